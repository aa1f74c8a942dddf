"""Guesses which setting was meant by an unknown key or flag, which is often another trainer's name for it."""

import difflib
from dataclasses import asdict

from .config import SECTIONS, Config, flatten

# Names from transformers, Megatron-LM, DeepSpeed, nanoGPT, Lightning and torchtitan.
OTHER_NAMES = {
    "optim.lr": "learning_rate max_lr peak_lr base_lr",
    "optim.warmup": "warmup_steps warmup_iters lr_warmup_iters num_warmup_steps",
    "optim.schedule": "scheduler lr_scheduler lr_scheduler_type lr_decay_style",
    "optim.clip": "grad_clip clip_grad max_grad_norm gradient_clipping gradient_clip_val max_norm",
    "optim.weight_decay": "wd",
    "optim.betas": "beta1 beta2 adam_beta1 adam_beta2",
    "optim.eps": "adam_eps adam_epsilon",
    "optim.name": "optimizer",
    "train.steps": "max_steps num_steps max_iters train_iters train_steps total_steps iterations",
    "train.global_batch": "batch batch_size global_batch_size train_batch_size bs",
    "train.micro_batch": "micro_batch_size per_device_train_batch_size train_micro_batch_size_per_gpu "
    "local_batch_size device_batch_size",
    "train.precision": "dtype bf16 fp16 mixed_precision amp",
    "train.device": "accelerator",
    "train.recompute": "gradient_checkpointing activation_checkpointing recompute_activations",
    "train.compile": "torch_compile",
    "train.log_every": "logging_steps log_interval log_every_n_steps log_freq",
    "train.eval_every": "eval_steps eval_interval val_check_interval",
    "checkpoint.every": "save_steps save_interval save_every checkpoint_interval",
    "checkpoint.keep": "save_total_limit keep_latest_k",
    "parallel.tensor": "tp tp_size tensor_parallel tensor_parallel_size tensor_parallel_degree "
    "tensor_model_parallel_size",
    "parallel.pipeline": "pp pp_size pipeline_parallel pipeline_parallel_size pipeline_parallel_degree "
    "pipeline_model_parallel_size",
    "parallel.data": "dp dp_size data_parallel data_parallel_size gpus num_gpus devices "
    "nproc_per_node world_size",
    "parallel.sequence": "sp sequence_parallel",
    "parallel.zero": "zero_stage zero_optimization fsdp use_distributed_optimizer",
    "model.context": "seq_len seq_length sequence_length max_seq_len max_seq_length max_length block_size "
    "context_length",
    "model.layers": "n_layer n_layers num_layers num_hidden_layers depth",
    "model.hidden": "hidden_size n_embd d_model dim width",
    "model.heads": "n_head n_heads num_heads num_attention_heads",
    "model.kv_heads": "n_kv_heads num_key_value_heads num_query_groups",
    "model.mlp_hidden": "intermediate_size ffn_hidden_size d_ff",
    "model.max_positions": "max_position_embeddings n_positions",
    "model.init_from": "model_name_or_path pretrained from_pretrained",
    "data.train": "dataset dataset_name data_path train_file train_data",
    "data.val": "validation_file valid_data_path val_data eval_dataset",
    "data.tokenizer": "tokenizer_name tokenizer_model",
    "log.wandb": "wandb_project report_to",
    "run_dir": "output_dir out_dir output save save_dir load resume resume_from_checkpoint checkpoint_dir",
}
# For these, no setting means the same.
EXPLANATIONS = {
    "gradient accumulation follows from train.global_batch, the samples in a step, and train.micro_batch, "
    "those in one pass of a rank": "gradient_accumulation_steps gradient_accumulation grad_accum "
    "grad_accum_steps accumulate_grad_batches",
    "optim.floor gives the final learning rate, as a share of optim.lr": "min_lr",
    "optim.warmup gives the warm-up, as a number of steps": "warmup_ratio lr_warmup_fraction",
}


def advice_for_key(key: str) -> str:
    """What to tell someone who has given a key that does not exist."""
    if explanation := _by_name(EXPLANATIONS).get(_last_name(key)):
        return explanation
    meant = _settings_meant(key)
    return f"did you mean {' or '.join(meant)}?" if meant else "see `megapos train --help`"


def unknown_flag(word: str) -> ValueError:
    """The error for a word such as `--steps` or `--learning-rate=0.1`."""
    flag = word.partition("=")[0]
    name = flag.lstrip("-")
    if name in SECTIONS:
        advice = f"did you mean {name}=OPTION, or a key that starts with `{name}.`?"
    else:
        advice = advice_for_key(name)
    return ValueError(f"there is no flag {flag}, and settings are written as key=value; {advice}")


def _settings_meant(key: str) -> list[str]:
    """Another tool's name comes first, then our own name in another section, and then a misspelling."""
    ours, others, name = list(flatten(asdict(Config()))), _by_name(OTHER_NAMES), _last_name(key)
    if name in others:
        return [others[name]]
    if namesakes := [setting for setting in ours if _last_name(setting) == name]:
        return namesakes
    spellings = {setting: setting for setting in ours}
    if "." not in key:
        spellings |= {_last_name(setting): setting for setting in ours}
    section = key.removesuffix(key.rpartition(".")[2])
    spellings |= {f"{section}{other}": setting for other, setting in others.items()}
    return [spellings[nearest] for nearest in difflib.get_close_matches(key, spellings, n=1, cutoff=0.7)]


def _by_name(table: dict[str, str]) -> dict[str, str]:
    return {name: meaning for meaning, names in table.items() for name in names.split()}


def _last_name(key: str) -> str:
    return key.rpartition(".")[2].replace("-", "_").lower()
