"""Scores a classifier on labelled texts, and predicts the labels of any."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from megapos.data.batch import Batch
from megapos.data.examples import read_examples
from megapos.data.labels import label_name
from megapos.layers.init import seeded
from megapos.models.classifier import batch_logits, label_loss
from megapos.models.contract import loss_of
from megapos.models.label_metrics import scores
from megapos.models.loss import Totals, means
from megapos.models.stock_code import has_stock_forward, has_stock_loss
from megapos.tasks.evaluation import Findings, finite_loss
from megapos.tasks.labelled_data import FramedExamples, LabelledData, spread
from megapos.tasks.task import EvaluationRequest


class LabelEvaluation:
    """An `Evaluation` of all of `data.val`, or of the part of `data.train` that a run has held out."""

    def __init__(self, request: EvaluationRequest) -> None:
        self._request, config = request, request.config
        self.differences: list[str] = []
        self.notes: list[str] = []
        if config.val is not None:
            examples = read_examples(config, "val", request.tokenizer, not request.wants_predictions)
            is_labelled = not request.wants_predictions or any(examples.labels.counts)
            self._inputs = FramedExamples(examples, request, is_labelled)
            self._indices = spread(np.arange(len(examples)), config.val_samples)
            labels = request.architecture.labels
            if (
                is_labelled
                and len(labels) > 1
                and not set(examples.labels.counts) <= set(map(label_name, labels))
            ):
                self.notes = [
                    f"The file's labels are read as numbers, from 0, of the model's {labels!r:.300}."
                ]
            if request.recorded and request.recorded["val"] != examples.content:
                self.differences = [f"{config.val} has other texts or labels than the run validated on"]
        elif request.recorded:
            data = LabelledData(request)
            self._inputs, self._indices = data.val, data.val_indices
            self.differences = data.differences(request.recorded)
        else:
            raise ValueError("this classifier has no validation split of its own; name a file of texts")
        self.samples = len(self._indices)

    def batch(self, first_sample: int, count: int) -> Batch:
        return self._inputs.batch(self._indices[first_sample : first_sample + count], first_sample)

    def measure(self, model: nn.Module, batches: Iterable[Batch], seed: int) -> Findings:
        device = next(model.parameters()).device
        totals, predictions = Totals(device), list[dict[str, Any]]()
        loss_follows_from_logits = has_stock_forward(model) and has_stock_loss(model)
        for batch in batches:
            logits = None
            with seeded(device, seed, batch.first_sample):
                if self._request.wants_predictions:
                    logits = batch_logits(model, batch)
                    predictions += self._predictions(logits, batch.first_sample)
                if not self._inputs.is_labelled:
                    continue
                if logits is not None and loss_follows_from_logits:
                    totals.add(label_loss(logits, batch.targets, training=False))
                else:
                    totals.add(loss_of(model, batch))
        values = scores(means(totals.read())) if self._inputs.is_labelled else {}
        finite_loss(values.get("loss", 0.0))
        shown = [f"{name} {value:.4f}" for name, value in values.items()] or ["no labels to score"]
        text = "\n".join([f"{'  '.join(shown)}  ({self.samples:,} examples)", *self._inputs.notes()])
        return Findings(values | {"examples": self.samples}, text, predictions)

    def _predictions(self, logits: Tensor, first_sample: int) -> Iterator[dict[str, Any]]:
        """As transformers' pipeline gives them: the likeliest label and its probability, or the number."""
        labels, places = self._request.architecture.labels, self._inputs.examples.labels.places
        if not logits.isfinite().all():
            raise ValueError("a prediction is not finite; use --precision fp32, or an earlier checkpoint")
        best, chosen = (logits.softmax(1) if len(labels) > 1 else logits).max(1)
        for index, score, label in zip(
            self._indices[first_sample:], best.tolist(), chosen.tolist(), strict=False
        ):
            yield {"label": labels[label], "score": score, "place": places[index]}
