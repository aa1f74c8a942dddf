"""Makes this process believe in H100s. Tensors on them have a shape and no values.

The device guard must be loaded before torch is imported; `server.py` does that.
"""

import contextlib
import math
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily

from tests.rehearsal.recorder import Recorder, aten, tensors_in

H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    uuid="rehearsal",
    major=9,
    minor=0,
    total_memory=81559 * 2**20,
    multi_processor_count=132,
    warp_size=32,
    regs_per_multiprocessor=2**16,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block=48 * 2**10,
    shared_memory_per_block_optin=227 * 2**10,
    shared_memory_per_multiprocessor=228 * 2**10,
    L2_cache_size=50 * 2**20,
    gcnArchName="",
)
LARGEST_REAL = 2**20  # elements of a host tensor above which it is fake too


def pretend(gpus=8):
    answers = {
        "is_available": True,
        "device_count": gpus,
        "get_device_properties": H100,
        "get_device_name": H100.name,
        "get_device_capability": (H100.major, H100.minor),
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "memory_stats": {},
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    }
    zeros = "current_device memory_allocated max_memory_allocated _exchange_device _maybe_exchange_device"
    idle = "_lazy_init set_device set_rng_state empty_cache reset_peak_memory_stats manual_seed_all"
    for name, answer in (answers | dict.fromkeys(zeros.split(), 0) | dict.fromkeys(idle.split())).items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.device = type("device", (contextlib.nullcontext,), {})
    torch.cuda.default_generators = (torch.Generator(),) * gpus
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None
    torch.Tensor.pin_memory = lambda tensor: tensor

    fake_tensor.init_gpu_context = lambda device: None
    FakeTensorMode.avoid_device_init = True
    FakeTensor.tolist = _read_as_zeros
    FakeTensor.data_ptr = lambda tensor: tensor.storage_offset() * tensor.element_size()
    torch.nn.Module._apply = _convert_module
    F.scaled_dot_product_attention = _flash_attention
    F.rms_norm = _fused_rms_norm


def _read_as_zeros(tensor):
    tensor.cpu()  # the wait is real, though the values are not
    return np.zeros(tensor.shape, int).tolist()


def _convert_module(module, convert, recurse=True):
    """Torch swaps fake parameters in place, which fails while anything refers to them weakly."""
    for child in module.children() if recurse else ():
        child._apply(convert)
    for tensors in (module._parameters, module._buffers):
        for name, tensor in tensors.items():
            if tensor is not None and (converted := torch.no_grad()(convert)(tensor)) is not tensor:
                is_parameter = tensors is module._parameters
                tensors[name] = (
                    torch.nn.Parameter(converted, tensor.requires_grad) if is_parameter else converted
                )
    return module


def _flash_attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, **_):
    """A CPU build cannot choose a CUDA kernel, and would keep every score."""
    assert attn_mask is None or attn_mask.is_cuda
    return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal)[0]


def _fused_rms_norm(x, shape, weight, eps):
    """A CPU build lacks this CUDA kernel too. LayerNorm's keeps the same tensors."""
    return F.layer_norm(x, shape, weight, None, eps)


class FakeCuda(Recorder):
    """Records a rank whose GPU is fake. Small host tensors stay real, so that host code runs as it is."""

    def __init__(self):
        super().__init__("cuda")
        self.fakes = FakeTensorMode(allow_non_fake_inputs=True)
        torch.cuda.synchronize = self.device.synchronize

    def execute(self, operator, arguments, options):
        if operator is torch.ops.prim.device.default:  # most calls are this one, so it takes a short cut
            return arguments[0].fake_device
        if operator is aten._local_scalar_dense.default and isinstance(arguments[0], FakeTensor):
            return 0
        if operator is torch.ops._c10d_functional.wait_tensor.default:  # the fake one would return a copy
            return arguments[0]
        if _stays_real(operator, arguments, options):
            with unset_fake_temporarily():
                return operator(*arguments, **options)
        return operator(*arguments, **options)


def _stays_real(operator, arguments, options):
    if str(options.get("device")).startswith("cuda"):
        return False
    if operator is aten.empty.memory_format:
        return math.prod(arguments[0]) <= LARGEST_REAL
    return not any(isinstance(tensor, FakeTensor) for tensor in tensors_in([*arguments, *options.values()]))
