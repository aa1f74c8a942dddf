"""A GPT or a BERT that gives each text a label or a number, with the head that transformers gives its family.

family        reads                        then
a decoder     the last token               classifier.output
BERT          the first token              pooler, tanh, dropout, classifier.output
RoBERTa       the first token              dropout, classifier.dense, tanh, dropout, classifier.output
ModernBERT    the first token, or the mean transform, classifier.output
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megapos.data.batch import Batch
from megapos.layers.architecture import Architecture
from megapos.layers.cross_entropy import at_least_fp32
from megapos.layers.dropout import seeded_dropout, seeds_at, token_seeds
from megapos.layers.init import init_method_normal
from megapos.layers.linear import ColumnParallelLinear
from megapos.models.bert import Transform, replicated_dense
from megapos.models.label_metrics import class_sums, regression_sums
from megapos.models.loss import Loss
from megapos.models.pooling import EndToEnd, Rows
from megapos.models.transformer import Transformer

BEFORE_DENSE, BEFORE_OUTPUT = -2, -3  # dropout's places; those of the body start at -1


class ClassifierHead(nn.Module):
    """The layers that a language model lacks. They are replicated, since they see one row for each text."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.dense = replicated_dense(architecture) if architecture.position_offset else None
        self.output = ColumnParallelLinear(
            architecture.hidden,
            len(architecture.labels),
            bias=not architecture.is_causal,
            init_method=init_method_normal(architecture.init_std),
        )
        self.dropout = 0.0 if architecture.is_causal or architecture.embedding_norm else architecture.dropout

    def forward(self, pooled: Tensor, seeds: Tensor | None) -> Tensor:
        """`seeds` has one for each row, or is None for no dropout."""
        placed = seeds_at(seeds if self.dropout else None, [BEFORE_DENSE, BEFORE_OUTPUT])
        if self.dense is not None:
            pooled = self.dense(seeded_dropout(pooled, placed[BEFORE_DENSE], self.dropout)).tanh()
        pooled = seeded_dropout(pooled, placed[BEFORE_OUTPUT], self.dropout)
        with torch.autocast(pooled.device.type, enabled=False):  # 16 bits are too coarse for a regression
            return self.output(pooled.to(at_least_fp32(pooled.dtype)))


class Classifier(Transformer):
    """It has an output for each of `architecture.labels`. With one label, that is a number to regress on.

    See `Transformer` for the arguments.

    >>> model = Classifier(Architecture(kind="bert", vocab_size=11, layers=1, labels=["no", "yes"]))
    >>> model(torch.tensor([[1, 2, 3]])).shape
    torch.Size([1, 2])
    """

    output_modules = ("norm", "pooler", "transform", "classifier")

    def _check_architecture(self, architecture: Architecture) -> None:
        if not architecture.labels:
            raise ValueError(f"{type(self).__name__} needs the names of its labels; use task=classify")

    def _add_head(self) -> None:
        architecture, kept = self.architecture, modules_from_language_model(self.architecture)
        self.pooler = replicated_dense(architecture) if "pooler" in kept else None
        self.transform = Transform(architecture) if "transform" in kept else None
        self.classifier = ClassifierHead(architecture)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        samples: int = 0,
        seed: int | None = None,
        first_sample: int = 0,
        **options: Any,
    ) -> Tensor:
        """The logits, `[batch, labels]`, of `[batch, length]` ids. The options are those of `hidden_states`.

        Args:
            samples: instead of a text in each row, one row holds this many end to end, and `document_ids`
                numbers them from 0.
        """
        seed, first_sample = self._dropout_key(seed, first_sample)
        texts = EndToEnd(options["document_ids"][0], samples) if samples else Rows(input_ids, attention_mask)
        if not self.architecture.mean_pooling:
            options["only"] = texts.last_tokens() if self.architecture.is_causal else texts.first_tokens()
        hidden = self.hidden_states(
            input_ids, attention_mask, seed=seed, first_sample=first_sample, end_to_end=samples > 0, **options
        )
        if not self.is_last_stage:
            return hidden
        pooled = texts.means(hidden) if self.architecture.mean_pooling else hidden[0]
        if self.transform is not None:
            pooled = self.transform(pooled)
        if self.pooler is not None:
            pooled = self.pooler(pooled).tanh()
        seeds = None
        if self.training and seed is not None:
            seeds = token_seeds(seed, first_sample, len(pooled), 1, pooled.device)
        return self.classifier(pooled, seeds)

    def run_stage(self, batch: Batch, stream: Tensor | None) -> Tensor | Loss:
        output = batch_logits(self, batch) if stream is None else batch_logits(self, batch, stream=stream)
        return label_loss(output, batch.targets, self.training) if self.is_last_stage else output

    def _loss_from_forward(self, batch: Batch) -> Tensor | Loss:
        return self.run_stage(batch, None)


def modules_from_language_model(architecture: Architecture) -> tuple[str, ...]:
    """The modules after the body that a classifier shares with the language model of its architecture."""
    if architecture.is_causal or architecture.position_offset:
        return ()
    return ("transform",) if architecture.embedding_norm else ("pooler",)


def batch_logits(model: nn.Module, batch: Batch, **options: Any) -> Tensor:
    """A classifier's logits for a batch whose samples lie end to end."""
    if batch.token_type_ids is not None:
        options["token_type_ids"] = batch.token_type_ids
    return model(batch.tokens, document_ids=batch.document_ids, samples=len(batch.targets), **options)


def label_loss(logits: Tensor, targets: Tensor, training: bool) -> Loss:
    """The cross entropy of `[samples, labels]` logits, or with one label the squared error.

    The sums behind F1 and the correlation mean little for one step, so only validation has them.
    """
    if logits.shape[1] == 1:
        predictions = logits[:, 0]
        total = F.mse_loss(predictions, targets.to(logits.dtype), reduction="sum")
        return Loss(total, len(targets), metrics={} if training else regression_sums(predictions, targets))
    predicted = logits.argmax(1)
    metrics = {} if training else class_sums(predicted, targets, logits.shape[1])
    metrics["accuracy"] = (predicted == targets).sum()
    return Loss(F.cross_entropy(logits, targets, reduction="sum"), len(targets), metrics=metrics)
