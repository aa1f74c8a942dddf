"""Attention masks and position ids for padding, caches, windows and packed documents."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megapos.layers.checks import require


def _as_keep_mask(mask: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        rule = "a keep-mask holds 1 for a visible token and 0 for a hidden one, and is not additive"
        require((mask == 0) | (mask == 1), mask, rule)
    return mask.bool()


def extended_attention_mask(
    mask: Tensor | None,
    *,
    causal: bool = False,
    query_length: int | None = None,
    document_ids: Tensor | None = None,
    mask_queries: bool = False,
    dtype: torch.dtype = torch.bool,
) -> Tensor:
    """Turn a keep-mask into the smallest 4-D mask that broadcasts to `[batch, heads, queries, keys]`.

    Args:
        mask: 1 or True where a key is visible, as `[batch, keys]`, `[batch, queries, keys]` or 4-D. It may
            be None if `document_ids` is given.
        causal: hide each query's later keys.
        query_length: the queries are the last this many keys; those before them are a cached prefix.
        document_ids: `[batch, keys]`. A query sees only the keys of its own document.
        mask_queries: a padded query sees nothing, as in BERT's outer-product mask. Needs a 2-D mask.
        dtype: bool gives the logical result, True where visible, as SDPA takes it. A float dtype gives 0
            and `-inf` to add to the scores. There a row with no visible key is left open, so that softmax
            yields no NaN; that row's output means nothing.

    >>> extended_attention_mask(torch.tensor([[0, 1, 1]]), causal=True, query_length=2).int()
    tensor([[[[0, 1, 0],
              [0, 1, 1]]]], dtype=torch.int32)
    """
    if mask is None:
        if document_ids is None:
            raise ValueError("pass a mask, or document_ids with mask=None")
        mask = torch.ones_like(document_ids, dtype=torch.bool)
    shape = tuple(mask.shape)
    if not 2 <= mask.dim() <= 4:
        raise ValueError(
            f"a mask must be [batch, keys], [batch, queries, keys] or 4-D, but has shape {shape}"
        )
    if mask_queries and mask.dim() != 2:
        raise ValueError(f"mask_queries needs a [batch, keys] mask, but this one has shape {shape}")
    if dtype != torch.bool and not dtype.is_floating_point:
        raise ValueError(f"dtype must be torch.bool or a float type, but got {dtype}")

    keep = _as_keep_mask(mask)
    while keep.dim() < 4:
        keep = keep.unsqueeze(1)
    rows, keys = keep.shape[2:]
    queries = query_length if query_length is not None else keys if rows == 1 else rows
    aligned = causal or mask_queries or document_ids is not None  # the queries are among the keys
    if queries < 0 or rows not in (1, queries, keys) or (queries > keys and (aligned or rows == keys > 1)):
        raise ValueError(f"a mask of shape {shape} does not fit {queries} queries")
    first = keys - queries
    if rows not in (1, queries):
        keep = keep[:, :, first:]

    if mask_queries:
        keep = keep & keep[..., first:].mT
    if causal:
        index = torch.arange(keys, device=mask.device)
        keep = keep & (index[first:, None] >= index)
    if document_ids is not None:
        if document_ids.dim() != 2 or document_ids.shape[1] != keys:
            raise ValueError(
                f"document_ids has shape {tuple(document_ids.shape)}; it must be [batch, {keys}]"
            )
        keep = keep & (document_ids[:, None, first:, None] == document_ids[:, None, None, :])
    if dtype == torch.bool:
        return keep
    return torch.zeros_like(keep, dtype=dtype).masked_fill(~keep & keep.any(-1, keepdim=True), -torch.inf)


def within_window(queries: Tensor, keys: Tensor, window: int, causal: bool) -> Tensor:
    """Whether the query at each index sees the key at each index. The two tensors are broadcast.

    >>> within_window(torch.tensor(2), torch.arange(5), window=2, causal=False).int()
    tensor([0, 1, 1, 1, 0], dtype=torch.int32)
    """
    last = queries if causal else queries + (window - 1)
    return (keys > queries - window) & (keys <= last)


def position_ids(
    token_ids: Tensor,
    *,
    mask: Tensor | None = None,
    document_ids: Tensor | None = None,
    offset: int | Tensor = 0,
) -> Tensor:
    """The position of each of the `[batch, length]` tokens: how many real ones precede it in its document.

    Args:
        mask: a `[batch, keys]` keep-mask. Padding takes no position, and is given 0.
        document_ids: `[batch, keys]`. Positions restart where the id changes.
        offset: the number of cached tokens before these. `mask` and `document_ids` may cover the cache as
            well, and then it is they that say how many of those tokens count.

    >>> position_ids(torch.zeros(1, 5), document_ids=torch.tensor([[0, 0, 0, 1, 1]]))
    tensor([[0, 1, 2, 0, 1]])
    """
    length = token_ids.shape[-1]
    shapes = [tuple(given.shape) for given in (mask, document_ids) if given is not None]
    keys = shapes[0][-1] if shapes else length
    if keys < length or any(shape != (*token_ids.shape[:-1], keys) for shape in shapes):
        raise ValueError(
            f"a mask or document_ids of shapes {shapes} cannot describe {tuple(token_ids.shape)}"
        )
    real = token_ids.new_ones((*token_ids.shape[:-1], keys), dtype=torch.bool)
    real = real if mask is None else _as_keep_mask(mask)
    before = real.cumsum(-1) - real.long()
    if keys == length:
        before = before + (offset.view(-1, 1) if isinstance(offset, Tensor) and offset.dim() else offset)
    if document_ids is not None:
        starts = F.pad(document_ids[..., 1:] != document_ids[..., :-1], (1, 0))
        before = before - (before * starts).cummax(-1).values
    return (before * real)[..., keys - length :]
