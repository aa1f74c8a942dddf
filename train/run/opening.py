"""Opens the data that a config names, as its task reads it."""

from megapos.data.dataset import tokenizer_for
from megapos.data.tokenizer import Tokenizer
from megapos.tasks.registry import task_for
from megapos.tasks.task import DataRequest, TaskData

from ..settings.config import Config, load_target


def data_request(config: Config, tokenizer: Tokenizer | None = None) -> DataRequest:
    """By default with the tokenizer that the config names."""
    own_class = load_target(config.data._target_) if config.data._target_ else None
    tokenizer = tokenizer or tokenizer_for(config.data)
    return DataRequest(config.data, tokenizer, config.model.completed(), config.train.seed, own_class)


def open_data(config: Config, tokenizer: Tokenizer | None = None) -> tuple[Tokenizer, TaskData]:
    request = data_request(config, tokenizer)
    return request.tokenizer, task_for(config.task, config.model).open_data(request)
