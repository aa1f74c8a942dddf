"""Other trainers, set up to do our work: the same model, first weights, batches, precision and optimizer.

Each builder takes the `Work` and returns the function that trains one step and gives its loss.
"""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megapos.train.settings.config import Config
from torch import Tensor

from megapos import load_pretrained
from megapos.checkpoint import newest_checkpoint
from megapos.data.batch import Batch

from .plain_gpt import PlainGPT, decay_groups

Step = Callable[[Batch], Tensor]


@dataclass(frozen=True)
class Work:
    """A resolved config, a run that holds its first weights, and those as a Hugging Face folder."""

    config: Config
    initial: Path
    exported: Path

    def weights(self) -> dict[str, Tensor]:
        """By the plain model's names."""
        stored = newest_checkpoint(self.initial)[0].tensors("model")
        return {re.sub(r"(embeddings|attention|mlp)\.", "", name): stored[name][...] for name in stored}

    def adamw(self, parameters: list[Tensor]) -> torch.optim.AdamW:
        optim = self.config.optim
        groups = decay_groups(parameters, optim.weight_decay)
        return torch.optim.AdamW(groups, optim.lr, (optim.betas[0], optim.betas[1]), optim.eps, fused=True)


def compiled_pytorch(work: Work) -> Step:
    shape, train = work.config.model, work.config.train
    model = PlainGPT(shape.vocab_size, shape.context, shape.layers, shape.hidden, shape.heads, True, "tanh")
    model.load_state_dict(work.weights())
    model.to(train.device).compile()
    optimizer = work.adamw(list(model.parameters()))

    def step(batch: Batch) -> Tensor:
        total = torch.zeros((), device=train.device)
        for tokens, targets in zip(
            batch.tokens.split(train.micro_batch), batch.targets.split(train.micro_batch), strict=True
        ):
            with torch.autocast(train.device, torch.bfloat16, enabled=train.precision == "bf16"):
                loss = model(tokens, targets) / work.config.micro_batches
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), work.config.optim.clip)
        optimizer.step()
        optimizer.zero_grad()
        return total

    return step


def _llama(work: Work, ours: bool) -> tuple[torch.nn.Module, list[torch.nn.Module], Callable]:
    """transformers' model, or ours so that only the engines differ; its blocks; and a call for its loss."""
    if ours:
        model = load_pretrained(work.initial).to(work.config.train.device).train()
        return model, list(model.blocks.values()), lambda run, batch: run(batch.tokens, target=batch.targets)

    import transformers

    def loss(run: Callable, batch: Batch) -> Tensor:
        return run(
            batch.tokens, labels=batch.targets, shift_labels=batch.targets.contiguous(), use_cache=False
        ).loss

    model = transformers.AutoModelForCausalLM.from_pretrained(work.exported, attn_implementation="sdpa")
    return model.to(work.config.train.device).train(), list(model.model.layers), loss


def _data_parallel_step(work: Work, model: torch.nn.Module, loss_of: Callable) -> Step:
    optimizer, train = work.adamw(list(model.parameters())), work.config.train

    def step(batch: Batch) -> Tensor:
        own = batch.map(lambda tensor: tensor.tensor_split(dist.get_world_size())[dist.get_rank()])
        with torch.autocast(train.device, torch.bfloat16, enabled=train.precision == "bf16"):
            loss = loss_of(model, own)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), work.config.optim.clip)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(share := loss.detach().float() / dist.get_world_size())
        return share

    return step


def torch_ddp(work: Work) -> Step:
    model, _, loss_of = _llama(work, ours=False)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return _data_parallel_step(work, wrapped, loss_of)


def torch_fsdp2(work: Work, our_model: bool = False) -> Step:
    """A unit for each block, with 16-bit weights and fp32 gradient sums, as torchtitan sets it up."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    (model, blocks, loss_of), train = _llama(work, our_model), work.config.train
    mesh = dist.init_device_mesh(train.device, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16 if train.precision == "bf16" else None, torch.float32)
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return _data_parallel_step(work, model, loss_of)


def megatron_core(work: Work) -> Step:
    """Its `GPTModel` with the local layer spec, so without Transformer Engine, and fp32 masters."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    shape, device, bf16 = work.config.model, work.config.train.device, work.config.train.precision == "bf16"
    if device == "cpu":  # the two things that it needs to run there
        torch.cuda.current_device = lambda: "cpu"
        tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    parallel_state.initialize_model_parallel(size := dist.get_world_size())
    if device == "cuda":
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    dtype = torch.bfloat16 if bf16 else torch.float32
    config = TransformerConfig(
        num_layers=shape.layers,
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        tensor_model_parallel_size=size,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        activation_func=partial(F.gelu, approximate="tanh"),
        use_cpu_initialization=True,
        bf16=bf16,
        params_dtype=dtype,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(),
        shape.vocab_size,
        shape.context,
        share_embeddings_and_output_weights=True,
    )
    model.to(device, dtype)

    names = {"embedding.word_embeddings": "tokens", "embedding.position_embeddings": "positions"}
    names |= {
        "decoder.final_layernorm": "norm",
        "decoder.layers": "blocks",
        "input_layernorm": "attention_norm",
    }
    names |= {"self_attention.linear_qkv": "qkv", "self_attention.linear_proj": "output"}
    names |= {"pre_mlp_layernorm": "mlp_norm", "mlp.linear_fc1": "up", "mlp.linear_fc2": "down"}
    weights, parameters, masters, sharded = work.weights(), [], [], []
    for name, parameter in model.named_parameters():
        full = weights[re.sub("|".join(names), lambda found: names[found[0]], name)]
        if "qkv" in name:  # it keeps each head's query, key and value together
            full = full.unflatten(0, (3, shape.heads, -1)).transpose(0, 1).flatten(0, 2)
        sharded.append(full.shape != parameter.shape)
        own = full.chunk(size, parameter.partition_dim)[dist.get_rank()] if sharded[-1] else full
        parameters.append(parameter)
        masters.append(own.to(device, copy=True, memory_format=torch.contiguous_format))
        masters[-1].grad = torch.empty_like(masters[-1])
        parameter.data.copy_(own)
    optimizer, grads = work.adamw(masters), [master.grad for master in masters]
    counted = [grad for grad, split in zip(grads, sharded, strict=True) if split or dist.get_rank() == 0]
    positions = torch.arange(shape.context, device=device).expand(work.config.train.global_batch, -1)
    hidden = torch.ones(1, 1, shape.context, shape.context, dtype=torch.bool, device=device).triu(1)

    @torch.no_grad()
    def step(batch: Batch) -> Tensor:
        with torch.enable_grad():
            loss = model(batch.tokens, positions, hidden, labels=batch.targets).mean()
            loss.backward()
        torch._foreach_copy_(grads, [parameter.grad for parameter in parameters])
        model.zero_grad()
        dist.all_reduce(squares := torch.stack(torch._foreach_norm(counted)).square().sum())
        torch._foreach_mul_(grads, (work.config.optim.clip / (squares.sqrt() + 1e-6)).clamp(max=1))
        optimizer.step()
        torch._foreach_copy_(parameters, masters)
        return loss

    return step


def transformers_with_deepspeed(work: Work) -> Step:
    """With SDPA, DeepSpeed's bf16 mode and ZeRO-1. Each rank takes its share of a batch's rows."""
    import deepspeed
    import transformers

    from megapos import extended_attention_mask, position_ids

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # training never uses it
    causal, train = work.config.model.kind == "gpt", work.config.train
    loader = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMaskedLM
    model = loader.from_pretrained(work.exported, attn_implementation="sdpa").train()
    bucket = model.num_parameters() // 2 * 2
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": work.config.optim.clip,
        "bf16": {"enabled": train.precision == "bf16"},
        "zero_optimization": {"stage": 1, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket},
    }
    engine = deepspeed.initialize(
        model=model, optimizer=work.adamw(list(model.parameters())), config=settings
    )[0]

    def step(batch: Batch) -> Tensor:
        count = (batch.targets >= 0).sum()
        own = batch.map(lambda tensor: tensor.tensor_split(dist.get_world_size())[dist.get_rank()])
        if causal:
            inputs = {"labels": own.targets, "shift_labels": own.targets.contiguous(), "use_cache": False}
        elif (own.document_ids > 0).any():  # one of our packed batches, to show that the two agree
            mask = extended_attention_mask(None, document_ids=own.document_ids)
            positions = position_ids(own.tokens, document_ids=own.document_ids)
            inputs = {"labels": own.targets, "attention_mask": mask, "position_ids": positions}
        else:
            inputs = {"labels": own.targets, "attention_mask": own.document_ids == 0}
        loss = engine(own.tokens, **inputs).loss
        engine.backward(loss)
        engine.step()
        dist.all_reduce(share := loss.detach().float() * (own.targets >= 0).sum() / count)
        return share

    return step
