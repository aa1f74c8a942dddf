"""Which parameters Muon is for."""

from torch import nn

from megapos.layers.embedding import VocabParallelEmbedding
from megapos.layers.head import VocabParallelHead
from megapos.parallel.shard import parameter_shards

TABLES = nn.Embedding | nn.EmbeddingBag | VocabParallelEmbedding


def hidden_matrices(model: nn.Module, vocab_size: int, *, frozen: bool = False) -> list[nn.Parameter]:
    """The trained matrices of any model, without its embedding tables and its head.

    With `frozen`, those that do not train are listed too.

    The head is a `VocabParallelHead`, or else the last matrix with a row for each token. A model can name
    further children that belong to it in `output_modules`.

    >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))
    >>> [matrix is model[1].weight for matrix in hidden_matrices(model, vocab_size=9)]
    [True]
    """
    shards, modules = parameter_shards(model), list(model.modules())
    matrices = [p for p in model.parameters() if len(shards[p].shape) == 2 and min(shards[p].shape) > 1]
    ends: list[nn.Module] = [module for module in modules if isinstance(module, TABLES | VocabParallelHead)]
    ends += [child for name, child in model.named_children() if name in getattr(model, "output_modules", ())]
    others = {parameter for module in ends for parameter in module.parameters()}
    if not any(isinstance(module, VocabParallelHead) for module in modules):
        others.update([matrix for matrix in matrices if shards[matrix].shape[0] == vocab_size][-1:])
    return [matrix for matrix in matrices if (frozen or matrix.requires_grad) and matrix not in others]


def token_table(model: nn.Module, vocab_size: int) -> nn.Parameter | None:
    """The weight of the model's first embedding that has a row for each token."""
    tables = (module for module in model.modules() if isinstance(module, TABLES))
    return next((table.weight for table in tables if table.num_embeddings == vocab_size), None)  # type: ignore[return-value]
