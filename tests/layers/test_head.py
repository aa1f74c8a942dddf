import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from megapos import VocabParallelEmbedding, VocabParallelHead, full_state_dict, load_full_state_dict
from megapos.layers import fused_loss
from tests.parallel.harness import assert_same_grads, full_grads, on_ranks, relative_error


def heads(group, vocab, width=6, bias=True, **options):
    dense, head = nn.Linear(width, vocab, bias), VocabParallelHead(vocab, width, bias, group=group, **options)
    load_full_state_dict(head, dense.state_dict())
    return head, dense


def errors_against_float64(head, dense, hidden, target, dtype, scale=1.0, **options):
    """The relative error of the loss and of each gradient under autocast."""
    hidden.requires_grad_()
    with torch.autocast(hidden.device.type, dtype, enabled=dtype != torch.float32):
        loss = head(hidden, target, **options).mean()
    (loss * scale).backward()
    exact = hidden.detach().double().requires_grad_()
    expected = F.cross_entropy(dense.double()(exact), target, **options).mean()
    (expected * scale).backward()
    pairs = [(loss, expected), (hidden.grad, exact.grad)]
    pairs += [(grad, dense.get_parameter(name).grad) for name, grad in full_grads(head).items()]
    return [relative_error(*pair) for pair in pairs]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("vocab", "bias", "smoothing", "ignored"),
    [(3, True, 0.1, -100), (7, False, 0.0, -100), (13, True, 0.2, 4)],
)
@on_ranks(None, 2, 4)
def test_loss_and_gradients_equal_dense_for_any_upstream(group, vocab, bias, smoothing, ignored, reduction):
    head, dense = (module.double() for module in heads(group, vocab, bias=bias))
    hidden, target = (
        torch.randn(3, 5, 6, dtype=torch.float64, requires_grad=True),
        torch.randint(vocab, (3, 5)),
    )
    target[0, 1] = ignored
    options = {"label_smoothing": smoothing, "ignore_index": ignored, "reduction": reduction}
    assert_close(head(hidden), dense(hidden))
    expected = F.cross_entropy(dense(hidden).mT, target, **options)
    for scale in (-0.7, 0.0, 65536.0):
        actual = head(hidden, target, **options)
        assert_close(actual, expected)
        for _ in range(2):  # the second pass needs the retained graph
            upstream, grads = scale * torch.rand_like(expected), []
            for loss in (actual, expected):
                hidden.grad = None
                loss.backward(upstream, retain_graph=True)
                grads.append(hidden.grad)
            assert_close(*grads)
            assert_same_grads(head, dense)


@pytest.mark.parametrize("trained", ["hidden", "weight", "bias"])
@on_ranks(2)
def test_any_one_input_can_train_alone(group, trained):
    head, dense = heads(group, 7)
    hidden, target = torch.randn(5, 6, requires_grad=trained == "hidden"), torch.randint(7, (5,))
    for name, parameter in (*head.named_parameters(), *dense.named_parameters()):
        parameter.requires_grad_(name == trained)
    actual, expected = (
        head(hidden, target, label_smoothing=0.1),
        F.cross_entropy(dense(hidden), target, label_smoothing=0.1),
    )
    if trained == "hidden":
        assert_close(torch.autograd.grad(actual, hidden), torch.autograd.grad(expected, hidden))
    else:
        (actual + expected).backward()
        assert_same_grads(head, dense)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1.0), (torch.float16, 65536.0)])
@on_ranks(2)
def test_16_bit_gradients_are_within_rounding_over_many_chunks(group, dtype, scale, reduction):
    hidden, target = torch.randn(64 * 256, 16), torch.randint(101, (64 * 256,))
    with mock.patch.object(fused_loss, "CPU_CHUNK", 1):
        errors = errors_against_float64(
            *heads(group, 101, 16), hidden, target, dtype, scale, reduction=reduction, label_smoothing=0.1
        )
    assert max(errors) < torch.finfo(dtype).eps / 2, errors


@on_ranks(2)
def test_a_bf16_head_returns_an_fp32_loss_and_bf16_gradients(group):
    head, dense = (module.bfloat16() for module in heads(group, 101, 16))
    hidden, target = torch.randn(600, 16).bfloat16(), torch.randint(101, (600,))
    assert head(hidden, target).dtype == torch.float32
    assert max(errors_against_float64(head, dense, hidden, target, torch.float32)) < 2**-7


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-7)])
@pytest.mark.inductor
def test_the_compiled_pass_over_the_logits_equals_dense(dtype, tolerance):
    head, dense = (module.to(dtype) for module in heads(None, 101, 16, compiled=True))
    hidden, target = torch.randn(99, 16).to(dtype), torch.randint(101, (99,))
    assert max(errors_against_float64(head, dense, hidden, target, torch.float32)) < tolerance


class Sizes(TorchDispatchMode):
    """The most elements of any tensor that is made, and of any that a collective returns."""

    made = received = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        size = max((leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf)), default=0)
        self.made = max(self.made, size)
        if "c10d" in function.namespace:
            self.received = max(self.received, size)
        return result


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("chunk", "rows"), [(fused_loss.CPU_CHUNK, 1024), (256 * 500, 256)])
@on_ranks(2)
def test_logits_are_never_all_held_or_gathered(group, chunk, rows, reduction):
    head, hidden = VocabParallelHead(1000, 8, group=group), torch.randn(2048, 8, requires_grad=True)
    with mock.patch.object(fused_loss, "CPU_CHUNK", chunk), Sizes() as sizes:
        head(hidden, torch.randint(1000, (2048,)), reduction=reduction).sum().backward()
    assert (sizes.made, sizes.received) == (rows * 500, hidden.numel())


@pytest.mark.parametrize(
    ("grad", "frozen", "products"), [(False, False, 1), (True, True, 2), (True, False, 3)]
)
def test_only_the_needed_matrix_products_run(grad, frozen, products):
    head, hidden = VocabParallelHead(16, 8).requires_grad_(not frozen), torch.randn(10, 8, requires_grad=True)
    counter = FlopCounterMode(
        display=False, custom_mapping={torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a.numel() * b[1]}
    )
    with counter, torch.set_grad_enabled(grad):
        loss = head(hidden, torch.randint(16, (10,)))
        if grad:
            loss.backward()
    assert counter.get_total_flops() == products * 2 * 10 * 8 * 16


def tied(group, head_first):
    embedding = VocabParallelEmbedding(7, 4, group=group)
    modules = [("embedding", embedding), ("head", VocabParallelHead(7, 4, tied_to=embedding))]
    return nn.ModuleDict(modules[::-1] if head_first else modules)


@pytest.mark.parametrize("head_first", [False, True])
@pytest.mark.parametrize("change", ["deepcopy", "cast", "meta", "reload", "assign"])
@on_ranks(2)
def test_a_tied_weight_stays_one_parameter_with_both_gradients(group, change, head_first):
    original = tied(group, head_first)
    state = {name: tensor.clone() for name, tensor in original.state_dict().items()}
    with torch.device("meta" if change in ("meta", "assign") else "cpu"):
        model = copy.deepcopy(original) if change == "deepcopy" else tied(group, head_first)
    if change == "cast":
        model.bfloat16().float()
    elif change == "meta":
        model.to_empty(device="cpu").embedding.reset_parameters()
    elif change != "deepcopy":
        model.load_state_dict(state, assign=change == "assign")
        assert_close(model.state_dict(), state)
    (parameter,) = model.parameters()
    assert parameter is not original.head.weight
    assert parameter.tensor_model_parallel

    ids, table = torch.arange(7), full_state_dict(model)["head.weight"].requires_grad_()
    model.head(model.embedding(ids), ids.flip(0)).backward()
    F.cross_entropy(table[ids] @ table.T, ids.flip(0)).backward()
    assert_close(*full_grads(model).values(), table.grad)


@on_ranks(2)
def test_a_head_cannot_be_tied_to_another_layout(group):
    for embedding in (VocabParallelEmbedding(7, 4), VocabParallelEmbedding(8, 4, group=group)):
        with pytest.raises(ValueError, match="cannot be tied"):
            VocabParallelHead(7, 4, group=group, tied_to=embedding)


@pytest.mark.gpu
@pytest.mark.parametrize("compile_pass", [False, True])
@pytest.mark.parametrize(
    ("dtype", "scale", "bound"),
    [(torch.float32, 1, 1e-5), (torch.bfloat16, 1, 2**-6), (torch.float16, 65536, 2**-9)],
)
def test_on_cuda_the_loss_and_gradients_are_within_rounding(dtype, scale, bound, compile_pass):
    head, dense = (module.cuda() for module in heads(None, 1001, 64, compiled=compile_pass))
    hidden, target = torch.randn(4096, 64).cuda(), torch.randint(1001, (4096,)).cuda()
    assert max(errors_against_float64(head, dense, hidden, target, dtype, scale, label_smoothing=0.1)) < bound


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_fp16_products_of_a_gpu_keep_small_probabilities(smoothing):
    from megapos.layers.cross_entropy import CrossEntropy
    from megapos.layers.fused_loss import _sweep

    hidden, weight = torch.randn(16, 8).half(), (0.1 * torch.randn(50_001, 8)).half()
    target, loss = torch.randint(50_001, (16,)), CrossEntropy(50_001, None, -100, smoothing, "sum")
    _, grads = _sweep((hidden, weight, None, target), loss, False, [True, True, False], None)
    exact = [hidden.double().requires_grad_(), weight.double().requires_grad_()]
    F.cross_entropy(F.linear(*exact), target, reduction="sum", label_smoothing=smoothing).backward()
    others = torch.ones(50_001, dtype=torch.bool).index_fill(0, target, False)
    for actual, expected in [(grads[0], exact[0].grad), (grads[1][others], exact[1].grad[others])]:
        assert (actual - expected).norm() < 2e-3 * expected.norm()


def test_the_gpus_form_of_the_exponentials_is_the_formula():
    logits = (5 * torch.randn(4, 24)).bfloat16()
    logits[:, 21:] = logits[3] = -torch.inf  # padding, and a rank that holds none of the vocabulary
    expected = (logits[:3].double() - logits[:3].amax(1, keepdim=True)).exp()
    largest = logits.amax(1)
    peak, total = fused_loss.exponentiate_with_casts_(logits, torch.empty(4, 24))
    assert peak[:3].equal(largest[:3].float())
    assert_close(logits[:3], expected.bfloat16())
    assert_close(total[:3].double(), expected.sum(1), rtol=4e-3, atol=0)
    assert (total[3], logits[3].count_nonzero()) == (0, 0)


@pytest.mark.parametrize("copies_all", [True, False])
@pytest.mark.parametrize("rows", [3, 16, 21])
def test_an_aligned_weight_multiplies_as_the_padded_one_would(rows, copies_all):
    weight, padding = torch.randn(rows, 5), -rows % 8
    padded, aligned = F.pad(weight, (0, 0, 0, padding)), fused_loss.AlignedWeight(weight, padding, copies_all)
    x, bias, logits = torch.randn(4, 5), torch.randn(len(padded)), torch.empty(4, len(padded))
    for added in (bias, None):
        aligned.project(x, added, logits)
        assert_close(logits, F.linear(x, padded, added))
    assert_close(aligned.project_back(logits), logits @ padded)
