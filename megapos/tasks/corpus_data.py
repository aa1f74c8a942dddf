"""Text and token files, as the data of a task."""

from collections.abc import Mapping
from typing import Any

from megapos.data.dataset import Dataset
from megapos.data.resume import data_differences, describe_data
from megapos.tasks.task import DataRequest


class CorpusData(Dataset):
    """Packed windows of the corpora in `data.train`. It is a `TaskData`."""

    reads_in_thread = True

    def __init__(self, request: DataRequest, *, masked: bool) -> None:
        config, architecture = request.config, request.architecture
        if config.args or config.val_args:
            raise ValueError("data.args and data.val_args are for a dataset class; name it in data._target_")
        super().__init__(
            config,
            request.tokenizer,
            context=architecture.context,
            masked=masked,
            seed=request.seed,
            vocab_size=architecture.vocab_size,
        )

    def describe(self) -> dict[str, Any]:
        return describe_data(self)

    def differences(self, recorded: Mapping[str, Any]) -> list[str]:
        return data_differences(recorded, self)
