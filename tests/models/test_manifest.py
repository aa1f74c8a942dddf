"""Seeded mutations of a checkpoint's manifest: each gives a clear error or the right content."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch

from megapos.checkpoint import MANIFEST, Checkpoint, manifest_checksum
from megapos.models.pretrained import open_source
from tests.mock_hub import go_offline
from tests.mutations import mutate_bytes, mutate_object

RELEASED = Path(__file__).parents[1] / "train/version_1/run/checkpoints/step_2"
VALID = (RELEASED / MANIFEST).read_bytes()


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "step_2")


def test_a_damaged_manifest_is_refused_unless_it_still_means_the_same(folder):
    generator, refused = random.Random(0), 0
    for _ in range(500):
        (folder / MANIFEST).write_bytes(mutate_bytes(VALID, generator))
        try:
            assert Checkpoint.open(folder).manifest == Checkpoint.open(RELEASED).manifest
        except ValueError as error:
            assert MANIFEST in str(error)
            refused += 1
    assert 400 < refused < 500


def test_an_edited_manifest_with_a_new_checksum_gives_a_clear_error_or_the_stored_weights(
    folder, monkeypatch
):
    go_offline(monkeypatch)
    generator, opened = random.Random(0), 0
    expected = {name: tensor[...] for name, tensor in open_source(RELEASED).tensors().items()}
    for _ in range(500):
        manifest = mutate_object(json.loads(VALID), generator)
        (folder / MANIFEST).write_text(json.dumps(manifest | {"checksum": manifest_checksum(manifest)}))
        try:
            source = open_source(folder)
            assert source.tokenizer in ("bytes", None)
        except ValueError as error:
            assert str(folder) in str(error)
            continue
        tensors = {name: tensor[...] for name, tensor in source.tensors().items()}
        torch.testing.assert_close(tensors, expected, atol=0, rtol=0, msg=json.dumps(manifest))
        opened += 1
    assert 100 < opened < 400
