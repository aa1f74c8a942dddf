"""The text that these tests train on, and ways to make and to change a run."""

import json

from megapos.checkpoint import MANIFEST, manifest_checksum
from tests.train import runs

TEXT = "The naïve layout changes the speed and the memory, never the result. " * 40
GPT2 = "openai-community/gpt2"


def train(run, corpus, *overrides):
    data = f"data.train={corpus}", f"data.cache_dir={corpus.parent}/cache", "data.val_fraction=0.1"
    quick = "train.device=cpu train.precision=fp32 train.sample_tokens=0 log.tensorboard=false"
    return runs.train(run, [*data, *overrides], quick)


def edit_manifest(checkpoint, change):
    manifest = json.loads((checkpoint / MANIFEST).read_text())
    change(manifest)
    (checkpoint / MANIFEST).write_text(json.dumps(manifest | {"checksum": manifest_checksum(manifest)}))
