"""All that the trainer knows of what is learned. A new task implements `Task`, and joins `registry.TASKS`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, runtime_checkable

from torch import nn

from megapos.data.batch import Batch
from megapos.data.config import DataConfig
from megapos.data.tokenizer import ByteTokenizer, Tokenizer
from megapos.layers.architecture import Architecture
from megapos.models.kinds import stock_class
from megapos.tasks.evaluation import Evaluation, TokenEvaluation


@dataclass(frozen=True)
class DataRequest:
    """What a task opens its data from.

    Attributes:
        architecture: the model's, completed.
        seed: decides the order of the samples, and whatever is drawn for each.
        own_class: what `config._target_` names. The caller imports it, so the library never has to.
    """

    config: DataConfig
    tokenizer: Tokenizer
    architecture: Architecture
    seed: int
    own_class: Callable[..., Any] | None = None


@dataclass(frozen=True, kw_only=True)
class EvaluationRequest(DataRequest):
    """What `megapos eval` is asked to measure. Files that the user has named are in `config.val`.

    Attributes:
        recorded: the run's `TaskData.describe()` if its own validation split is meant, or else None.
        knows_tokenizer: False if the model has none, and `tokenizer` only fills the field.
        wants_predictions: only a task that `learns_labels` is asked for them.
    """

    recorded: Mapping[str, Any] | None
    knows_tokenizer: bool
    wants_predictions: bool


class TaskData(Protocol):
    """A run's samples, by number. It is opened once before the ranks start, and then by every rank.

    A sample must depend on the request and on its number alone, however the numbers are split into calls.
    That makes every layout see the same data, and a resume exact. Batches of equal `count` must have
    `tokens` of one shape, unless the task `runs_end_to_end`.

    Attributes:
        notes: sentences for the run's header.
        validation_samples: how many rows one validation has; at least one.
        reads_in_thread: whether batches may be made in a thread while the model runs. Data that uses
            global random generators must say no, since the model uses them too.
    """

    notes: list[str]
    validation_samples: int
    reads_in_thread: bool

    def train_batch(self, first_sample: int, count: int) -> Batch:
        """Consecutive samples of an endless stream."""

    def validation_batch(self, first_sample: int, count: int) -> Batch:
        """Consecutive rows of the validation split, which is the same every time and for every seed."""

    def describe(self) -> dict[str, Any]:
        """What a checkpoint records of the data, in JSON's types.

        `tokenizer` is the tokenizer's identity, or None if the ids are not known to be its own.
        """

    def differences(self, recorded: Mapping[str, Any]) -> list[str]:
        """How the data differs from an earlier `describe()`, as phrases. With any, a run cannot go on."""


@runtime_checkable
class CountsTokens(Protocol):
    """A `TaskData` whose samples are shorter than the context says so, for the logged tokens and speed."""

    def count_tokens(self, first_sample: int, count: int) -> int:
        """The real tokens in that `train_batch`."""


class Task(ABC):
    """Gives the batches, and the class of the model whose `loss(batch)` is trained on.

    Attributes:
        masks_tokens: whether it hides tokens of its input, at `data.mask_rate`.
        learns_labels: whether its model has `model.labels` for outputs, and not the vocabulary.
        runs_end_to_end: whether a batch is one row of samples with no padding, and so of any length.
        head_modules: the children of its model that train in full under LoRA.
        sample_flops: a model that trains with fewer operations a token is quick enough on the CPU to write
            a `sample` at the end of its run. 0 is for a task that has no sample.
    """

    masks_tokens: ClassVar[bool] = False
    sample_flops: ClassVar[float] = 0
    learns_labels: ClassVar[bool] = False
    runs_end_to_end: ClassVar[bool] = False
    head_modules: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def open_data(self, request: DataRequest) -> TaskData:
        """Open and check the data. Raises ValueError for what the user must put right."""

    def tokenizer_to_keep(self, tokenizer: Tokenizer) -> Tokenizer:
        """The tokenizer as the run stores it, and so as its export carries it."""
        return tokenizer

    def sample(self, model: nn.Module, request: DataRequest, max_tokens: int) -> str:
        """Text that shows what the trained model has learned."""
        return ""

    def usual_settings(self, request: Callable[[], DataRequest], given: Mapping[str, Any]) -> dict[str, Any]:
        """Values that suit the task and its data, under keys such as `optim.lr`, for a run that is new.

        `given` has the user's own settings, which win. Nothing that changes the result may depend on the
        layout's. `request()` loads the tokenizer, so call it only to look at the data.
        """
        return {}

    def open_evaluation(self, request: EvaluationRequest) -> Evaluation:
        """What `megapos eval` measures: by default, the loss on the validation split of `open_data`."""
        data = self.open_data(request)
        differences = [] if request.recorded is None else data.differences(request.recorded)
        tokenizer = request.tokenizer if request.knows_tokenizer else None
        return TokenEvaluation(data.validation_batch, data.validation_samples, differences, tokenizer)

    def validation_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        """What is logged, from each sum of a validation's losses divided by their count."""
        return dict(means)

    def loss_unit(self, architecture: Architecture, tokenizer: Tokenizer | None) -> str:
        """The words that follow the validation loss at the end of a run."""
        return "nats a byte" if isinstance(tokenizer, ByteTokenizer) else "nats a token"

    def model_class(self, architecture: Architecture) -> Any:
        """The class that is trained unless `model._target_` names another."""
        return stock_class(architecture)
