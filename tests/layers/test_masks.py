import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from megapos import extended_attention_mask, position_ids
from tests.parallel.harness import compiled

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
rows = st.lists(st.lists(st.integers(0, 1), min_size=5, max_size=5), min_size=2, max_size=2)


@pytest.mark.parametrize(
    ("causal", "packed", "mask_queries"), list(itertools.product([False, True], repeat=3))
)
@given(keep=rows, starts=rows, queries=st.integers(1, 5), dtype=st.sampled_from([bool, int, float]))
def test_a_bool_mask_is_the_logical_result_and_no_larger(
    causal, packed, mask_queries, keep, starts, queries, dtype
):
    documents = torch.tensor(starts).cumsum(1)

    def sees(sample, query, key):
        same = documents[sample, query] == documents[sample, key]
        hidden = (
            (causal and key > query) or (packed and not same) or (mask_queries and not keep[sample][query])
        )
        return bool(keep[sample][key]) and not hidden

    actual = extended_attention_mask(
        torch.tensor(keep, dtype=dtype),
        causal=causal,
        query_length=queries,
        document_ids=documents if packed else None,
        mask_queries=mask_queries,
    )
    assert actual.dtype == torch.bool
    assert actual.shape == (2, 1, queries if causal or packed or mask_queries else 1, 5)
    expected = [[[sees(b, q, k) for k in range(5)] for q in range(5 - queries, 5)] for b in range(2)]
    assert actual[:, 0].expand(2, queries, 5).tolist() == expected


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries", [None, 2])
def test_one_pattern_gives_one_result_in_every_rank(causal, queries):
    keep = torch.tensor([[1, 1, 0], [0, 1, 1], [1, 0, 1]]).bool()
    full = keep[:, None, None].expand(3, 3, 3, 3)
    expected = (full.tril() if causal else full)[:, :, -(queries or 3) :]
    for mask in (keep, keep[:, None], full[:, 0], full, keep[:, None, None]):
        actual = extended_attention_mask(mask, causal=causal, query_length=queries)
        assert torch.equal(actual.expand_as(expected), expected)


@pytest.mark.parametrize(("shape", "options"), [((1, 5), {"query_length": 2}), ((1, 2, 5), {})])
def test_queries_follow_a_cached_prefix(shape, options):
    assert extended_attention_mask(torch.ones(shape), causal=True, **options).sum(-1).tolist() == [[[4, 5]]]


@pytest.mark.parametrize("dtype", FLOATS)
def test_an_additive_mask_hides_any_score(dtype):
    scores = torch.tensor([-6000, 6000], dtype=dtype) + extended_attention_mask(
        torch.tensor([[1, 0]]), dtype=dtype
    )
    assert_close(scores.softmax(-1).flatten(), torch.tensor([1, 0], dtype=dtype), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_rows_that_see_nothing_stay_finite(dtype):
    keep, x = (
        torch.tensor([[0, 0, 1, 1], [0, 0, 0, 0]]),
        torch.randn(2, 1, 4, 8, dtype=dtype, requires_grad=True),
    )
    logical, additive = (
        extended_attention_mask(keep, causal=True, dtype=kind) for kind in (torch.bool, dtype)
    )
    assert torch.equal(additive == 0, logical | ~logical.any(-1, keepdim=True))
    outputs = [F.scaled_dot_product_attention(x, x, x, mask) for mask in (logical, additive)]
    for output in (*outputs, (x @ x.mT + additive).softmax(-1) @ x):
        assert output.isfinite().all()
        assert torch.autograd.grad(output.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        (torch.tensor([[0.0, -10000.0]]), {}, "not additive, but got -10000"),
        (torch.tensor([[0.0, -torch.inf]]), {}, "not additive"),
        (torch.ones(1, 1, 1, 2, 2), {}, r"\(1, 1, 1, 2, 2\)"),
        (torch.ones(2), {}, r"\(2,\)"),
        (torch.ones(1, 2), {"causal": True, "query_length": 3}, "3 queries"),
        (torch.ones(1, 2, 2), {"mask_queries": True}, "mask_queries"),
        (torch.ones(1, 2), {"document_ids": torch.ones(1, 3)}, "document_ids"),
        (torch.ones(1, 2), {"dtype": torch.int32}, "int32"),
        (None, {}, "pass a mask"),
    ],
)
def test_bad_masks_are_refused(mask, options, message):
    with pytest.raises(ValueError, match=message):
        extended_attention_mask(mask, **options)


@pytest.mark.parametrize(
    ("length", "options", "expected"),
    [
        (3, {}, [0, 1, 2]),
        (2, {"offset": 4}, [4, 5]),
        (2, {"offset": [4]}, [4, 5]),
        (5, {"mask": [[0, 0, 1, 1, 1]]}, [0, 0, 0, 1, 2]),
        (2, {"mask": [[0, 0, 1, 1, 1]], "offset": 3}, [1, 2]),
        (5, {"document_ids": [[0, 0, 0, 1, 1]]}, [0, 1, 2, 0, 1]),
        (3, {"document_ids": [[0, 1, 1]], "offset": 4}, [4, 0, 1]),
        (1, {"document_ids": [[0, 0, 0, 1, 1]], "offset": 4}, [1]),
        (5, {"mask": [[0, 1, 1, 1, 1]], "document_ids": [[7, 7, 7, 2, 2]]}, [0, 0, 1, 0, 1]),
    ],
)
def test_positions_count_the_real_tokens_before_in_the_document(length, options, expected):
    options = {
        name: torch.tensor(value) if isinstance(value, list) else value for name, value in options.items()
    }
    assert_close(position_ids(torch.zeros(1, length, dtype=torch.int32), **options), torch.tensor([expected]))


def test_masks_and_positions_compile_whole_and_still_check_values():
    def build(keep, documents):
        mask = extended_attention_mask(keep, causal=True, document_ids=documents, dtype=torch.float32)
        return mask, position_ids(keep, mask=keep, document_ids=documents)

    keep, documents, run = torch.tensor([[0, 1, 1, 1]]), torch.tensor([[0, 0, 1, 1]]), compiled(build)
    assert_close(run(keep, documents), build(keep, documents))
    with pytest.raises(RuntimeError, match="not additive"):
        run(keep * -10000, documents)
