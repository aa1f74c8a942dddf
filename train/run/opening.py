"""Opens the data that a config names."""

from megapos.data.dataset import Dataset, tokenizer_for
from megapos.data.tokenizer import Tokenizer

from ..settings.config import Config


def open_data(config: Config, tokenizer: Tokenizer | None = None) -> tuple[Tokenizer, Dataset]:
    """By default with the tokenizer that the config names."""
    model, tokenizer = config.model, tokenizer or tokenizer_for(config.data)
    sizes = {"context": model.context, "vocab_size": model.vocab_size}
    return tokenizer, Dataset(
        config.data, tokenizer, masked=model.kind == "bert", seed=config.train.seed, **sizes
    )
