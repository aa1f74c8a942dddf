import bz2
import csv
import gzip
import io
import json
import lzma
import os
import re
import tarfile
from unittest.mock import patch

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from megapos.data import documents, fragments, prepare
from megapos.data.tokenizer import load_tokenizer
from tests.data.samples import PROSE, byte_tokens, json_lines, prepared

TEXTS = ["one", "twö\u2028\x85 lines\r\n", '"a", b;\tc']
LINES = [json.dumps({"text": text}, ensure_ascii=False).encode() for text in TEXTS]
CLEAN = b"\n".join(LINES) + b"\n"
BOM = b"\xef\xbb\xbf"


def table(values, kind=None, key="text"):
    sink = pyarrow.BufferOutputStream()
    parquet.write_table(pyarrow.table({key: pyarrow.array(values, kind)}), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


def rows(rows=None, **dialect):
    sink = io.StringIO()
    csv.writer(sink, **dialect).writerows(rows or [("id", "text"), *enumerate(TEXTS)])
    return sink.getvalue().encode()


def archive():
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("a.txt"))
    return sink.getvalue()


RECORDS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
SAME_TEXTS = {
    "clean.csv": rows(),
    "excel.CSV": BOM + rows(delimiter=";") + b";\r\n\r\n",
    "quoted.csv.gz": gzip.compress(rows(quoting=csv.QUOTE_ALL, lineterminator="\n")),
    "one_column.csv": rows([[text] for text in ["text", *TEXTS]]),
    "sheet.tsv": rows(delimiter="\t"),
    "array.json": json.dumps(RECORDS).encode(),
    "indented.json.xz": lzma.compress(BOM + b"\n" + json.dumps(RECORDS, indent=2).encode()),
    "a.jsonl.00": CLEAN,
    "a.jsonlines": CLEAN,
    "c4.json-00001-of-00002.gz": gzip.compress(CLEAN),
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
    with (
        patch.multiple(fragments, FRAGMENT_SIZE=piece),
        patch.object(documents, "BLOCK_SIZE", piece),
        patch.object(prepare, "BATCH_SIZE", batch),
    ):
        assert prepared(folder / "out", source) == byte_tokens(filter(None, texts))
    assert json.loads((folder / "out.meta.json").read_text())["skipped_documents"] == texts.count("")


@pytest.mark.parametrize("family", ["gpt", "bert", "llama", pytest.param("gpt2", marks=pytest.mark.hub)])
def test_a_long_text_streams_to_the_tokens_of_the_whole(family, small_tokenizers, tmp_path, monkeypatch):
    name = small_tokenizers.get(family, "openai-community/gpt2")
    tokenizer, text = load_tokenizer(name), PROSE * 100 + "brownfox" * 99
    (tmp_path / "in.txt").write_bytes(text.encode())
    monkeypatch.setattr(documents, "BLOCK_SIZE", 97)
    monkeypatch.setattr(fragments, "FRAGMENT_SIZE", 50)
    tokens = prepared(tmp_path / "out", tmp_path / "in.txt", "--tokenizer", name)
    assert tokens == [*tokenizer.encode_prompt(text), tokenizer.end_of_text_id]


@pytest.mark.parametrize("word", ["x", "some words ", "a" + " " * 100_000, "a[MASK]."])
def test_pieces_of_bytes_stay_small_whatever_the_text(word):
    text, size = word * (500_000 // len(word)), documents.BLOCK_SIZE
    blocks = [*((text[i : i + size], False) for i in range(0, len(text), size)), ("", True)]
    assert max(len(one.text) for one in fragments.cut(blocks, load_tokenizer("bytes"), "parse")) <= 2 * size


def test_a_stretch_too_long_to_tokenize_whole_is_refused(small_tokenizers, tmp_path, monkeypatch):
    monkeypatch.setattr(fragments, "UNBROKEN_LIMIT", 50_000)
    (tmp_path / "genome.txt").write_text("ACGT" * 30_000)
    with pytest.raises(ValueError, match=r"genome\.txt: over 50,000 characters"):
        prepared(tmp_path / "out", tmp_path / "genome.txt", "--tokenizer", small_tokenizers["gpt"])


def test_a_data_sets_tsv_keeps_its_quotation_marks(tmp_path):
    texts = ['"Hello," she said', '"open', 'a 5" disk']
    (tmp_path / "x.tsv").write_text("".join(f"{text}\t1\n" for text in ["text", *texts]))
    assert prepared(tmp_path / "out", tmp_path / "x.tsv") == byte_tokens(texts)


def test_a_stated_key_is_used_or_refused_and_a_stated_format_decides(tmp_path):
    (prose := tmp_path / "prose").write_text("text, and more text\n")
    (records := tmp_path / "records").write_bytes(CLEAN)
    with pytest.raises(ValueError, match=r"--text-key text would go unused: .*prose is read as plain text"):
        prepared(tmp_path / "out", prose, "--text-key", "text")
    assert prepared(tmp_path / "out", prose) == byte_tokens(["text, and more text\n"])
    assert prepared(tmp_path / "out", records, "--text-key", "text", "--format", "jsonl") == byte_tokens(
        TEXTS
    )
    assert prepared(tmp_path / "out", records, "--format", "text") == byte_tokens([CLEAN.decode()])


def test_a_data_sets_papers_and_links_add_no_documents(tmp_path):
    folder = tmp_path / "set"
    (folder / "v1").mkdir(parents=True)
    json_lines(folder / "v1" / "a.jsonl", TEXTS)
    for paper in ("README.md", "README_zh.txt", "LICENSE", "SHA256SUMS", "v1/dataset_info.json"):
        (folder / paper).write_text("about")
    (folder / "latest").symlink_to("v1")
    (folder / "v1" / "up").symlink_to("..")
    (folder / "newest.jsonl").symlink_to("v1/a.jsonl")
    assert prepared(tmp_path / "out", folder, folder / "v1") == byte_tokens(TEXTS)
    assert prepared(tmp_path / "out", folder / "*.md") == byte_tokens(["about"])


def test_a_pipe_is_refused_by_name(tmp_path):
    os.mkfifo(tmp_path / "stream")
    for name in (tmp_path / "stream", tmp_path):
        with pytest.raises(ValueError, match="stream is a pipe"):
            prepared(tmp_path / "out", name)


BAD = {
    "invalid.jsonl": (CLEAN + b'\n{"text": "a}\n', "line 5: invalid JSON"),
    "array.json": (b'[{"text": "a"}, 1]', "record 2: expected an object for each document"),
    "unclosed.json": (b'[{"text": "a"},\n', "line 2: invalid JSON"),
    "deep.json": (b"[" * 100_000, "nested too deeply"),
    "key.csv": (b"id,body\n1,a\n", "line 1: there is no 'text' among the keys ['id', 'body']"),
    "twice.csv": (b"text,text\na,b\n", "2 columns are called 'text'"),
    "comma.csv": (b'id,text\n1,"a\nb"\n2,c, d\n', "line 4: the row has 3 fields and the header has 2"),
    "unclosed.csv": (b'id,text\n1,"a\n2,b\n', "line 2: invalid row"),
    "latin.csv": (b"id,text\n1,a\n2,caf\xe9\n", "line 3: byte 0xe9 is not UTF-8"),
    "either.tsv": (b'id\ttext\n1\t"a\n2\tb"\n', "valid both as one field and as several rows"),
    "marked.tsv": ("id\ttext\n".encode("utf-16"), "is UTF-16"),
    "unmarked.txt": ("plain text".encode("utf-16-le"), "UTF-16"),
    "records.txt": (CLEAN, "begins as JSON or a table does"),
    "array.dat": (json.dumps(RECORDS, indent=2).encode(), "begins as JSON or a table does"),
    "rows.dat": (rows(), "begins as JSON or a table does"),
    "c.tar.gz": (gzip.compress(archive()), "is an archive"),
    "archive": (archive(), "an archive"),
    "a.zip": (b"PK", "is an archive"),
    "a.npy": (b"", "is a NumPy array"),
    "packed.txt": (gzip.compress(b"a"), "is compressed with gzip"),
    "tokens.bin.gz": (b"", "a compressed token file"),
    "pointer.jsonl": (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
    "cut.txt.xz": (lzma.compress(CLEAN)[:-12], "truncated"),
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
