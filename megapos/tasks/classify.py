"""Classification and regression: one label or one number for each text, or for each pair of texts."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from megapos.data.examples import Examples, read_examples
from megapos.data.labels import label_name
from megapos.data.text_pairs import Template
from megapos.data.tokenizer import Tokenizer
from megapos.layers.architecture import Architecture
from megapos.models.classifier import Classifier
from megapos.models.label_metrics import scores
from megapos.tasks.evaluation import Evaluation
from megapos.tasks.label_evaluation import LabelEvaluation
from megapos.tasks.labelled_data import LabelledData, held_out_count, refuse_unused_settings
from megapos.tasks.task import DataRequest, EvaluationRequest, Task, TaskData

SHORTEST_CONTEXT, LONGEST_CONTEXT = 128, 512
FEW_EXAMPLES = 2000  # these get a smaller batch, and so more steps
EPOCHS, EPOCHS_FROM_SCRATCH = 3, 10
FEWEST_STEPS, MOST_EPOCHS = 200, 20  # a small file gets more epochs, since a new head needs some steps
MOST_VALIDATIONS = 10


class Classify(Task):
    learns_labels = True
    runs_end_to_end = True
    head_modules = ("classifier", "pooler")

    def open_data(self, request: DataRequest) -> TaskData:
        return LabelledData(request)

    def open_evaluation(self, request: EvaluationRequest) -> Evaluation:
        return LabelEvaluation(request)

    def model_class(self, architecture: Architecture) -> Any:
        return Classifier

    def validation_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        return scores(means)

    def loss_unit(self, architecture: Architecture, tokenizer: Tokenizer | None) -> str:
        return "(the mean squared error)" if len(architecture.labels) == 1 else "nats an example"

    def usual_settings(self, request: Callable[[], DataRequest], given: Mapping[str, Any]) -> dict[str, Any]:
        opened = request()
        config, architecture = opened.config, opened.architecture
        refuse_unused_settings(config)
        examples = read_examples(config, "train", opened.tokenizer)
        is_tuned = given.get("model.init_from") is not None
        count = len(examples) - (held_out_count(len(examples), config.val_fraction) if not config.val else 0)
        batch = given.get("train.global_batch") or (16 if count < FEW_EXAMPLES else 32)
        epoch = max(count, 1) / batch
        usual_steps = (EPOCHS if is_tuned else EPOCHS_FROM_SCRATCH) * epoch
        steps = given.get("train.steps") or math.ceil(
            max(usual_steps, min(FEWEST_STEPS, MOST_EPOCHS * epoch))
        )
        # Decoders and ModernBERT are pretrained without dropout, and are tuned without it too.
        has_dropout = not is_tuned or not (architecture.is_causal or architecture.embedding_norm)
        return {
            "model.labels": given.get("model.labels") or _labels(examples, opened),
            "model.context": _context(examples, opened, is_tuned or bool(given.get("model.max_positions"))),
            "model.dropout": 0.1 if has_dropout else 0.0,
            "train.global_batch": batch,
            "train.steps": steps,
            "train.eval_every": math.ceil(max(epoch, steps / MOST_VALIDATIONS)),
            "optim.lr": _learning_rate(architecture.hidden, is_tuned, bool(given.get("lora.rank"))),
            "optim.warmup": steps // 10,
            "optim.schedule": "linear",
            "optim.floor": 0.0,
            "optim.weight_decay": 0.01,
            "optim.betas": [0.9, 0.999],
        }


def _labels(examples: Examples, request: DataRequest) -> list[str]:
    """A model that has these labels already keeps their order and their spelling, and so its head."""
    config, before = request.config, request.architecture.labels
    classes = examples.labels.classes(config.label_type)
    if classes is None:
        name = "score" if config.label_key.isdecimal() else config.label_key
        return before if len(before) == 1 else [name]
    are_indices = classes == [str(index) for index in range(len(before))]
    return before if are_indices or sorted(map(label_name, before)) == sorted(classes) else classes


def _context(examples: Examples, request: DataRequest, has_limit: bool) -> int:
    """A power of two that holds the longest example, within bounds. Room that no text fills costs nothing."""
    template = Template.of(request.tokenizer, is_pair=request.config.pair_key is not None)
    longest = max(int(examples.lengths.sum(1).max()) + template.added, SHORTEST_CONTEXT)
    context = min(2 ** math.ceil(math.log2(longest)), LONGEST_CONTEXT)
    return min(context, request.architecture.max_positions) if has_limit else context


def _learning_rate(hidden: int, is_tuned: bool, has_adapters: bool) -> float:
    """Wider models need less. Tuning all of BERT-base gets 4e-5, amid the rates that its authors tried."""
    if has_adapters:
        return round(min(max(0.3 / hidden, 2e-4), 1e-3), 7)
    return round(min((0.03 if is_tuned else 0.2) / hidden, 1e-3), 7)
