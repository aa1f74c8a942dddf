import bz2
import gzip
import json
import re
from unittest.mock import patch

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from megapos.data import documents, prepare
from megapos.data.tokenizer import load_tokenizer
from tests.data.samples import PROSE, byte_tokens, json_lines, prepared

TEXTS = ["one", "twö\u2028\x85 lines\r\n", "<|endoftext|>"]
LINES = [json.dumps({"text": text}, ensure_ascii=False).encode() for text in TEXTS]
CLEAN = b"\n".join(LINES) + b"\n"
BOM = b"\xef\xbb\xbf"


def table(values, kind=None, key="text"):
    sink = pyarrow.BufferOutputStream()
    parquet.write_table(pyarrow.table({key: pyarrow.array(values, kind)}), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


SAME_TEXTS = {
    "clean.jsonl": CLEAN,
    "windows.JSONL": BOM + b"\r\n\r\n \r\n".join(LINES),
    "joined.ndjson": b"".join(BOM + line + b"\n" for line in LINES),
    "members.json.gz": gzip.compress(CLEAN[:20], mtime=0) + gzip.compress(CLEAN[20:], mtime=0),
    "frames.jsonl.zst": b"".join(pyarrow.compress(x, "zstd", asbytes=True) for x in (CLEAN[:9], CLEAN[9:])),
    "old.jsonl.bz2": bz2.compress(CLEAN),
    "a [b] *.jsonl": CLEAN,
    "strings.parquet": table([None, *TEXTS]),
    "pandas.parquet.gzip": table(TEXTS, pyarrow.large_string()),
    "binary.parquet": table([text.encode() for text in TEXTS]),
    "dictionary.parquet": table(TEXTS, pyarrow.dictionary(pyarrow.int32(), pyarrow.string())),
}


@pytest.mark.parametrize("name", SAME_TEXTS)
def test_every_way_to_store_documents_gives_the_same_tokens(name, tmp_path):
    (tmp_path / name).write_bytes(SAME_TEXTS[name])
    assert prepared(tmp_path / "out", tmp_path / name) == byte_tokens(TEXTS)


def test_empty_documents_are_skipped_and_counted(tmp_path, capsys):
    source = json_lines(tmp_path / "in.jsonl", ["", "ab", None, "c"], key="body")
    assert prepared(tmp_path / "v1.2", source, "--text-key", "body") == byte_tokens(["ab", "c"])
    record = json.loads((tmp_path / "v1.2.meta.json").read_text())
    assert [record[key] for key in ("tokenizer", "documents", "skipped_documents", "tokens")] == [
        "bytes",
        2,
        2,
        5,
    ]
    assert "empty documents skipped: 2" in capsys.readouterr().out


def test_a_folder_is_its_visible_files_in_order_even_beside_an_output_of_its_name(tmp_path):
    folder = tmp_path / "books [old]"
    (folder / "b").mkdir(parents=True)
    (folder / "c").write_bytes(BOM + b"third\r\n")
    (folder / "b" / "x.txt.gz").write_bytes(gzip.compress(b"second"))
    (folder / "a.md").write_text("first")
    (folder / ".DS_Store").write_bytes(b"\xff")
    assert (
        prepared(folder, folder) == prepared(folder, folder) == byte_tokens(["first", "second", "third\r\n"])
    )


@given(st.lists(st.text(max_size=40)).filter(any), st.integers(4, 30), st.integers(1, 200))
def test_the_sizes_of_pieces_and_batches_change_nothing(tmp_path_factory, texts, piece, batch):
    folder = tmp_path_factory.mktemp("sizes")
    source = json_lines(folder / "in.jsonl", texts)
    with patch.object(documents, "PIECE_SIZE", piece), patch.object(prepare, "BATCH_SIZE", batch):
        assert prepared(folder / "out", source) == byte_tokens(filter(None, texts))
    assert json.loads((folder / "out.meta.json").read_text())["skipped_documents"] == texts.count("")


@pytest.mark.parametrize("family", ["gpt", "bert", "llama", pytest.param("gpt2", marks=pytest.mark.hub)])
def test_a_long_text_streams_to_the_tokens_of_the_whole(family, small_tokenizers, tmp_path, monkeypatch):
    name = small_tokenizers.get(family, "openai-community/gpt2")
    tokenizer, text = load_tokenizer(name), PROSE * 100
    (tmp_path / "in.txt").write_bytes(text.encode())
    monkeypatch.setattr(documents, "PIECE_SIZE", 97)
    tokens = prepared(tmp_path / "out", tmp_path / "in.txt", "--tokenizer", name)
    assert tokens == [*tokenizer.encode(text), tokenizer.end_of_text_id]


@pytest.mark.parametrize("word", ["x", "some words ", "a" + " " * 100_000])
def test_pieces_stay_small_whatever_the_text(word, tmp_path):
    path = tmp_path / "in.txt"
    path.write_text(word * (500_000 // len(word)))
    with path.open("rb") as file:
        sizes = [len(piece.text) for piece in documents.read_pieces(file, path, "text")]
    assert max(sizes) <= 2 * documents.PIECE_SIZE


BAD = {
    "invalid.jsonl": (CLEAN + b'\n{"text": "a}\n', "line 5: invalid JSON"),
    "array.json": (b'[{"text": "a"}]', "line 1: expected one object on each line"),
    "key.jsonl": (
        CLEAN + b'{"body": "a", "id": 1}',
        "line 4: there is no 'text' among the keys ['body', 'id']",
    ),
    "number.jsonl": (b'{"text": [1]}', "line 1: 'text' holds [1], which is not a string"),
    "latin.jsonl": (CLEAN + b'{"text": "caf\xe9"}', "line 4: byte 0xe9 is not UTF-8"),
    "surrogate.jsonl": (b'{"text": "\\ud83d"}', "line 1: '\\ud83d' is half of a surrogate pair"),
    "huge.jsonl": (b'{"text": "' + b"a" * (1 << 20) + b'"}', "line 1: the record is over the limit of 1 MiB"),
    "latin.txt": (BOM + "é\n".encode() * 30_000 + b"caf\xe9\n", "line 30001: byte 0xe9 is not UTF-8"),
    "cut.txt": (b"a\n\xe6\x9d", "line 2: byte 0xe6 is not UTF-8"),
    "cut.jsonl.gz": (gzip.compress(CLEAN)[:-12], "truncated"),
    "cut.jsonl.zst": (pyarrow.compress(CLEAN, "zstd", asbytes=True)[:-3], "truncated"),
    "cut.parquet": (table(TEXTS)[:-3], "Parquet magic bytes not found"),
    "key.parquet": (table(TEXTS, key="body"), "there is no 'text' among the keys ['body']"),
    "latin.parquet": (table([b"a", b"b", b"\xe9"]), "row 3: byte 0xe9 is not UTF-8"),
    "blank.jsonl": (b'\n{"text": ""}\n', "there are no tokens"),
    "empty.txt": (b"", "there are no tokens"),
    "tokens.bin": (b"ab", "is tokenized already"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_is_named_and_leaves_the_output_as_it_was(name, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "RECORD_LIMIT", 1 << 20)
    content, message = BAD[name]
    (tmp_path / name).write_bytes(content)
    output = tmp_path / "output"
    prepared(output / "out", json_lines(tmp_path / "good.jsonl", TEXTS))
    before = {path: path.read_bytes() for path in output.iterdir()}
    with pytest.raises(ValueError, match=re.escape(message)) as error:
        prepared(output / "out", tmp_path / name)
    assert name in str(error.value)
    assert {path: path.read_bytes() for path in output.iterdir()} == before


def test_the_draft_of_a_killed_run_is_cleared_away(tmp_path):
    (tmp_path / "to" / ".out.bin.partial-x").mkdir(parents=True)
    prepared(tmp_path / "to" / "out", json_lines(tmp_path / "in.jsonl", TEXTS))
    assert {path.name for path in (tmp_path / "to").iterdir()} == {"out.bin", "out.idx", "out.meta.json"}
