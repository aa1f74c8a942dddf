"""Text and token files, as the data of a task."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megapos.data.dataset import Dataset, Validation
from megapos.data.resume import data_differences, describe_data, validation_differences
from megapos.tasks.evaluation import Evaluation, TokenEvaluation
from megapos.tasks.task import DataRequest, EvaluationRequest, Task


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


class Pretraining(Task):
    """A task on corpora. Any corpus can be measured alone, without the one that was trained on."""

    def open_evaluation(self, request: EvaluationRequest) -> Evaluation:
        config, architecture, recorded = request.config, request.architecture, request.recorded
        if config.val is None:
            return super().open_evaluation(request)
        tokenizer = request.tokenizer if request.knows_tokenizer else None
        if tokenizer:  # these files are opened alone, and may record no tokenizer
            config = replace(config, tokenizer=tokenizer.name)
        validation = Validation.open(
            config,
            request.tokenizer,
            context=architecture.context,
            masked=self.masks_tokens,
            vocab_size=architecture.vocab_size,
        )
        differences = [] if recorded is None else validation_differences(recorded, validation)
        return TokenEvaluation(validation.batch, validation.samples, differences, tokenizer)
