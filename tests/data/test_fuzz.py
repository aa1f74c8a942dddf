"""Mutations of valid files: each gives an error that names the file, or the right tokens."""

import json
import random
import re
import shutil
from itertools import product

import numpy as np
import pytest

from megapos.data.indexed import open_token_file
from megapos.data.tokenizer import load_tokenizer
from tests.data.samples import dataset, json_lines, llmc, megatron, prepared

TOKENS = list(range(1, 25))
EDGES = [0, 1, 2, 7, 8, 24, 2**15, 2**31 - 1, 2**31, 2**32 - 1, 2**61, 2**63 - 1, 2**63, 2**64 - 1]


def mutations(data, fields, count=600):
    """`data` with a bit flipped, a field set to an edge value, or its end cut off or added to."""
    rng = random.Random(0)
    for _ in range(count):
        start, width = rng.choice(fields)
        at, value = start + rng.randrange(width), rng.choice(EDGES) % 256**width
        yield rng.choice(
            [
                data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
                data[:start] + value.to_bytes(width, "little") + data[start + width :],
                data[: rng.randrange(12, len(data))],
                data + rng.randbytes(rng.randrange(1, 20)),
            ]
        )


def opens_rightly(path):
    try:
        file = open_token_file(path)
        file.check(vocab_size=2**16)
    except ValueError as error:
        assert f"{path.parent}/x." in str(error)
        return False
    assert file.read(0, len(file), 2**16).tolist() == TOKENS
    starts = file.document_starts(0, len(file), 7)
    assert (np.diff(starts) >= 0).all() and set(starts) <= set(range(len(file)))
    return True


def test_megatrons_index(tmp_path):
    documents = [[TOKENS[:3], TOKENS[3:8]], [TOKENS[8:9]], [TOKENS[9:20], TOKENS[20:]]]
    megatron(tmp_path / "x", documents, np.uint16)
    valid = (tmp_path / "x.idx").read_bytes()
    fields = [(0, 9), (9, 8), (17, 1), (18, 8), (26, 8)]
    fields += [(at, 4) for at in range(34, 54, 4)] + [(at, 8) for at in range(54, len(valid), 8)]
    outcomes = []
    for mutated in mutations(valid, fields):
        (tmp_path / "x.idx").write_bytes(mutated)
        outcomes.append(opens_rightly(tmp_path / "x.bin"))
    assert 0 < sum(outcomes) < len(outcomes) / 5


@pytest.mark.parametrize("header", [(), (20240801, 7, "<u4")])
def test_llmcs_header(header, tmp_path):
    llmc(path := tmp_path / "x.bin", TOKENS, *header)
    outcomes = []
    for mutated in mutations(path.read_bytes(), [(0, 4), (4, 4), (8, 4), (0, 8), (12, 4), (1020, 4)]):
        path.write_bytes(mutated)
        outcomes.append(opens_rightly(path))
    assert 0 < sum(outcomes) < len(outcomes) / 3


@pytest.mark.parametrize("value", [None, True, -1, 2.5, "x", [], ["x"], {}, {"x": 1}])
def test_a_value_of_any_type_in_a_prepared_files_record(value, tmp_path):
    tokens = prepared(tmp_path / "x", json_lines(tmp_path / "text.jsonl", ["some text"]))
    valid = json.loads((tmp_path / "x.meta.json").read_text())
    for key in valid:
        (tmp_path / "x.meta.json").write_text(json.dumps(valid | {key: value}))
        try:
            data = dataset(tmp_path / "x", tokenizer="bytes")
        except ValueError as error:
            assert re.search(r"x\.(meta\.json|bin)", str(error))
        else:
            assert data.corpora[0].files[0].tokens.tolist() == tokens


@pytest.mark.parametrize("family", ["qwen", "bert_cased", "llama2"])
def test_a_value_of_any_type_in_a_tokenizers_config(family, small_tokenizers, tmp_path):
    folder = shutil.copytree(small_tokenizers[family], tmp_path / "x")
    valid = json.loads((folder / "tokenizer_config.json").read_text())
    keys = "eos_token cls_token added_tokens_decoder extra_special_tokens do_lower_case tokenizer_class"
    for key, value in product(keys.split(), [None, -1, "x", [1], {"x": 1}, {"content": 1}]):
        (folder / "tokenizer_config.json").write_text(json.dumps(valid | {key: value}))
        try:
            tokenizer = load_tokenizer(str(folder))
        except ValueError as error:
            assert f"cannot load tokenizer {folder}" in str(error)
        else:
            assert "quick" in tokenizer.decode(tokenizer.encode_input("a quick cat"))
