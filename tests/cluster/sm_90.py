"""The engine's compiled parts, through Inductor and Triton down to an H100's machine code. See sm_90.sh.

The kernels are built and never run: each compiled graph is then executed on fake tensors as it was traced.
"""

import re
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from megapos import Grid
from tests.rehearsal.conftest import fake_gpus  # noqa: F401
from tests.rehearsal.rank import fake_job
from tests.train.runs import layout

KERNEL = re.compile(r"async_compile\.triton\('(\w+)', '''(.*?)''', device_str", re.DOTALL)
H100_SHARED_MEMORY = 227 * 2**10


@dataclass
class Kernel:
    name: str
    ptx: str
    machine_code_bytes: int
    shared_memory: int


def build_instead_of_loading(kernels):
    """Have Inductor add each kernel to `kernels`, where it would load it onto a GPU."""
    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    h100 = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0)
    triton.runtime.driver.set_active(h100)

    from torch._inductor import codecache, config, graph, utils
    from torch._inductor.runtime import triton_helpers

    triton_helpers.set_driver_to_gpu = lambda: None
    utils.get_gpu_dram_gbps = lambda: 3350
    # These would time or run something on the device, or skip the build.
    for setting in ("shape_padding", "joint_graph_constant_folding", "use_static_cuda_launcher"):
        setattr(config, setting, False)
    config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False

    def build(lowering):
        for name, source in KERNEL.findall(lowering.codegen()[0].value):
            tuner = getattr(codecache.PyCodeCache.load(source), name)
            built = tuner._precompile_config(tuner.configs[0]).kernel
            kernels.append(Kernel(name, built.asm["ptx"], len(built.asm["cubin"]), built.metadata.shared))
        return SimpleNamespace(
            call=lambda inputs: lowering.orig_gm(*inputs), key="", __file__=__file__, runner=None
        )

    graph.GraphLowering.compile_to_module = build


def compile_two_steps(overrides, ranks):
    """Returns the kernels, the reasons for graph breaks, and how many graphs the second step added."""
    import torch
    from megapos.train.engine.engine import Engine
    from megapos.train.run.opening import open_data
    from torch._dynamo.utils import counters
    from torch._subclasses.fake_tensor import FakeTensorMode

    build_instead_of_loading(kernels := [])
    with fake_job(overrides, ranks, 0) as job:
        config, graphs = job.config, []
    torch.distributed.all_gather_object = lambda everyones, own: everyones.__setitem__(slice(None), [own])
    batch = open_data(config)[1].train_batch(0, config.train.micro_batch)
    grid = Grid(config.parallel.tensor)
    with FakeTensorMode(allow_non_fake_inputs=True):
        engine = Engine(config, grid, torch.device("cuda", 0))
        for step in (1, 2):
            engine.train_step(step, [batch.map(lambda tensor: tensor.to("cuda"))] * config.micro_batches)
            graphs.append(counters["stats"]["unique_graphs"])
    return kernels, list(counters["graph_break"]), graphs[1] - graphs[0]


@pytest.mark.parametrize(
    ("model", "ranks", "settings"),
    [
        ("model=gpt2", 1, "tensor=1 data=1"),
        ("model=gpt2 model.dropout=0.1", 4, "tensor=2 data=2 sequence=true zero=1"),
        ("model=gpt_modern data.isolate_documents=true", 2, "tensor=1 data=2 zero=3 recompute=true"),
        ("model=bert_base", 2, "tensor=2 data=1 sequence=false precision=fp16"),
        ("model=gpt_modern model.window=256 model.window_pattern=GL", 1, "tensor=1 data=1"),
    ],
)
def test_blocks_and_head_build_for_sm_90(fake_gpus, tmp_path, model, ranks, settings):  # noqa: F811
    overrides = f"{model} model.layers=2 model.vocab_size=50257 train.global_batch=16 "
    overrides += layout(f"{settings} micro_batch=4 compile=true") + f" run_dir={tmp_path}"
    kernels, breaks, later_graphs = fake_gpus(compile_two_steps, overrides.split(), ranks)
    print(f"\n{model} {settings}: {len(kernels)} kernels")
    assert (breaks, later_graphs) == ([], 0)
    assert all(kernel.machine_code_bytes and ".target sm_90" in kernel.ptx for kernel in kernels)
    assert max(kernel.shared_memory for kernel in kernels) <= H100_SHARED_MEMORY
    if "isolate_documents" in model or "bert" in model or "window" in model:
        assert any("flex_attention_backward" in kernel.name for kernel in kernels)

    # The head reads its logits in vectors of 8 or 16 bytes, and not one 16-bit number at a time.
    heads = [kernel for kernel in kernels if re.match(r"triton_red_.*exp2", kernel.name)]
    assert heads, " ".join(kernel.name for kernel in kernels)
    assert all(re.search(r"ld\.global[\w.:]*\.v[24]\.b32", kernel.ptx) for kernel in heads)
