# Every key, with its default and its meaning, is in the schema: train/settings/config.py.
defaults:
  - megapos_schema
  - model: gpt_tiny
  - data: python_docs
  - optim: adamw
  - parallel: auto
  - _self_
  - experiment: null

hydra:
  help:
    template: |
      usage: megapos train [OVERRIDES] [--multirun] [--config-dir DIR] [--config-name NAME]

      Trains a GPT or a BERT, and starts its own ranks. `megapos train run_dir=RUN` resumes a run.

      Groups, chosen as in `model=gpt2 optim=muon`:
      $APP_CONFIG_GROUPS
      Common keys, set as in `train.steps=2000`:
        task                        pretrain, chat or classify
        data.train, data.val        text, JSON Lines, Parquet or token files; a list blends them
        data._target_               your own dataset class, in place of data.train
        data.tokenizer              bytes, a hub name or a folder
        model.init_from             a hub name, a Hugging Face folder or a run
        lora.rank                   train low-rank adapters in place of the weights
        model._target_, .parts, .freeze
                                    your own model or block, and what does not train
        model.layers, .hidden, .heads, .context, .dropout, .position
        parallel.tensor, .data, .pipeline, .sequence, .zero
                                    the layout; it changes speed and memory, never the result
        train.steps, .stop_at, .global_batch, .micro_batch, .seed
        train.device, .precision, .compile, .recompute, .log_every, .eval_every
        optim.lr, .weight_decay, .clip, .warmup
        checkpoint.every, .keep
        run_dir                     where the config, the metrics and the checkpoints go

      `megapos config OVERRIDES` prints every key with the value that it would have.
      `--multirun optim.lr=1e-3,3e-3` runs a sweep. `--hydra-help` lists Hydra's own flags.
