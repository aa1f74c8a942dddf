"""Opens the data that a config names, as its task reads it."""

from megapos.data.dataset import tokenizer_for
from megapos.data.tokenizer import Tokenizer
from megapos.tasks.registry import task_for
from megapos.tasks.task import DataRequest, TaskData

from ..settings.config import Config, load_target


def open_data(config: Config, tokenizer: Tokenizer | None = None) -> tuple[Tokenizer, TaskData]:
    """By default with the tokenizer that the config names."""
    tokenizer = tokenizer or tokenizer_for(config.data)
    own_class = load_target(config.data._target_) if config.data._target_ else None
    request = DataRequest(config.data, tokenizer, config.model, config.train.seed, own_class)
    return tokenizer, task_for(config.task, config.model).open_data(request)
