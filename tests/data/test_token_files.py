import re
import resource
import tracemalloc
from itertools import accumulate

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from megapos.data import indexed, token_file
from megapos.data.corpus import Corpus
from megapos.data.indexed import open_token_file
from tests.data.samples import byte_tokens, dataset, json_lines, llmc, megatron, nanogpt, prepared


def test_megatron_reads_what_we_write_and_would_write_the_same_bytes(tmp_path):
    texts = [f"document {i}" for i in range(70_000)]  # more than one block of the index
    prepared(tmp_path / "ours", json_lines(tmp_path / "in.jsonl", texts))
    theirs = IndexedDataset(str(tmp_path / "ours"))
    assert theirs[69_999].tolist() == byte_tokens(texts[-1:])
    builder = IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), np.uint16)
    for text in texts:
        builder.add_document(byte_tokens([text]), [len(text) + 1])
    builder.finalize(str(tmp_path / "theirs.idx"))
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"ours{suffix}").read_bytes() == (tmp_path / f"theirs{suffix}").read_bytes()


def test_a_document_too_long_for_one_sequence_becomes_several(tmp_path, monkeypatch):
    monkeypatch.setattr(indexed, "LONGEST_SEQUENCE", 4)
    prepared(tmp_path / "out", json_lines(tmp_path / "in.jsonl", ["ab", "0123456789", "abc", "1234567"]))
    theirs = IndexedDataset(str(tmp_path / "out"))
    assert theirs.sequence_lengths.tolist() == [3, 4, 4, 3, 4, 4, 4]
    assert theirs.document_indices.tolist() == [0, 1, 4, 5, 7]


@pytest.mark.parametrize(
    ("ids", "dtype"), [([65535], np.uint16), ([65535, 65536], np.int32), ([70000], np.int32)]
)
def test_large_ids_come_back_unchanged_in_the_smallest_type(ids, dtype, tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(max(ids) + 1)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "in.txt").write_text(" ".join(map(str, ids)))
    tokens = prepared(tmp_path / "out", tmp_path / "in.txt", "--tokenizer", tmp_path, "--end-of-text", "7")
    theirs = IndexedDataset(str(tmp_path / "out"))
    assert tokens == theirs[0].tolist() == [*ids, 7]
    assert theirs[0].dtype == dtype


DOCUMENTS = st.lists(st.lists(st.lists(st.integers(0, 127), max_size=4), max_size=3), min_size=1, max_size=4)
TYPES = st.sampled_from([np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])


@given(st.lists(st.tuples(DOCUMENTS, TYPES), min_size=1, max_size=3), st.integers(1, 12))
def test_any_window_of_megatrons_files_has_their_tokens_and_documents(tmp_path_factory, files, width):
    folder = tmp_path_factory.mktemp("files")
    for i, (documents, dtype) in enumerate(files):
        megatron(folder / str(i), documents, dtype)
    flat = [
        [t for sequence in document for t in sequence] for documents, _ in files for document in documents
    ]
    tokens, starts = [t for document in flat for t in document], {0, *accumulate(map(len, flat))}
    corpus = Corpus(
        "test", [open_token_file(path) for path in sorted(folder.glob("*.bin"))], 128, 0, len(tokens)
    )
    assert sum(map(len, corpus.files)) == len(tokens)
    for at in range(len(tokens)):
        row = np.zeros(width, int)
        count = corpus.read(at, row)
        assert row[:count].tolist() == tokens[at : at + width]
        found = {at + start for start in corpus.document_starts(at, width, None)}
        assert found == starts & set(range(at, at + count))


@pytest.mark.parametrize("form", ["megatron", "nanogpt", "llmc16", "llmc32"])
def test_each_format_trains_on_its_tokens_and_knows_its_documents(form, tmp_path):
    a, b, c, end = 60_000, 60_001, 70_000 if form in ("megatron", "llmc32") else 65_535, 256
    tokens = [a, b, end, c, end, a, a, a]
    if form == "megatron":
        source, expected = megatron(tmp_path / "x", [[[a], [b]], [tokens[2:]]]), [0, 0, 1, 1, 1]
    elif form == "nanogpt":
        source, expected = nanogpt(tmp_path / "x.bin", tokens), [0, 0, 0, 1, 1]
    else:
        header = (20240801, 7, "<u4") if form == "llmc32" else ()
        llmc(tmp_path / "x_001.bin", tokens[3:], *header)
        llmc(tmp_path / "x_000.bin", tokens[:3], *header)
        source, expected = str(tmp_path / "x_*.bin"), [0, 0, 1, 1, 2]
    for path in tmp_path.iterdir():
        path.chmod(0o444)
    data = dataset(source, context=5, vocab_size=70_001, tokenizer="bytes", isolate_documents=True)
    batch = data.train_batch(0, 1)
    assert (batch.tokens.tolist(), batch.targets.tolist()) == ([tokens[:5]], [tokens[1:6]])
    assert batch.document_ids.tolist() == [expected]


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".bin", lambda data: data[:-2], "out.bin has 14 bytes, but out.idx describes 16"),
        (".bin", lambda data: data + data, "out.bin has 32 bytes, but out.idx describes 16"),
        (".bin", lambda data: b"z" + data[1:], "are not the pair that out.meta.json describes"),
        (".idx", lambda data: data[:-16] + data[-8:] * 2, "are not the pair that out.meta.json describes"),
        (".bin", None, "out.bin is missing"),
        (".idx", None, "out.idx is missing"),
        (".idx", lambda data: data[:-1], "out.idx is truncated"),
        (".idx", lambda data: data[:20], "out.idx is truncated"),
        (".idx", lambda data: b"", "out.idx does not start with MMIDIDX"),
        (".idx", lambda data: data[:9] + b"\2" + data[10:], "out.idx has version 2"),
        (".idx", lambda data: data[:17] + b"\6" + data[18:], "out.idx has token type 6"),
        (".meta.json", lambda data: data[:-9], "out.meta.json is damaged"),
    ],
)
def test_a_damaged_set_is_named(suffix, damage, message, tmp_path):
    prepared(tmp_path / "out", json_lines(tmp_path / "in.jsonl", ["abc", "def"]))
    path = tmp_path / f"out{suffix}"
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    for name in ("out", "out.*"):
        with pytest.raises(ValueError, match=re.escape(message)):
            dataset(str(tmp_path / name))


def test_a_damaged_flat_file_is_named(tmp_path):
    path = tmp_path / "x.bin"
    llmc(path, range(50))
    for content, message in [
        (path.read_bytes()[:-2], "x.bin has 1122 bytes, but its header describes 1124"),
        (path.read_bytes()[:100], "x.bin has 100 bytes"),
        (path.read_bytes()[:4] + b"\2" + path.read_bytes()[5:], "version 2"),
        (b"abc", "odd number of bytes"),
        (b"", "has no tokens"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            dataset(str(path))


@pytest.mark.parametrize("token", [-1, 7, 8])
def test_a_token_outside_the_vocabulary_is_found_on_opening(token, tmp_path):
    prefix = megatron(tmp_path / "x", [[[6] * 20 + [token, 0]]])
    with pytest.raises(ValueError, match=rf"data\.train.*x\.bin has token {token} at position 20.* of 7"):
        dataset(prefix, vocab_size=7)


def test_ten_billion_tokens_take_no_memory_and_each_batch_is_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(token_file, "file_hashes", lambda *_: ["remembered"])  # as after the first time
    path = tmp_path / "x.bin"
    with path.open("wb") as file:
        file.seek(2 * (10**10 - 600_000))
        file.write(b"\xff\xff")
        file.truncate(2 * 10**10)
    tracemalloc.start()
    data = dataset(str(path), context=1000, vocab_size=50_257)
    batch = data.train_batch(10**13, 8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20
    assert batch.tokens.shape == (8, 1000)
    assert data.validation_samples == 1000
    with pytest.raises(ValueError, match=r"x\.bin has token 65535 at position 9999400000"):
        data.validation_batch(400, 1)


def test_there_may_be_more_shards_than_open_files(tmp_path):
    for shard in range(600):
        llmc(tmp_path / f"{shard:03}.bin", [shard] * 4)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (500, limits[1]))
    try:
        data = dataset(str(tmp_path), val_fraction=0.001)
        assert sorted(data.train_batch(0, 599).tokens[:, 0].tolist()) == list(range(599))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("dtype", ["uint32", "int32", "int64"])
@pytest.mark.parametrize("vocab_size", [100, 50_257, 128_256])
def test_wide_tokens_with_no_header_are_read_only_when_their_width_is_stated(dtype, vocab_size, tmp_path):
    tokens = np.random.default_rng(0).integers(vocab_size, size=50)
    tokens.astype(dtype).tofile(path := tmp_path / "x.bin")
    with pytest.raises(ValueError, match=r"x\.bin has no header.*data\.token_dtype"):
        dataset(path, vocab_size=vocab_size)
    data = dataset(path, vocab_size=vocab_size, token_dtype=dtype, context=47)
    assert data.train_batch(0, 1).tokens.tolist() == [tokens[:47].tolist()]


def test_token_files_may_be_named_in_capitals(tmp_path):
    megatron(tmp_path / "x", [[[5] * 9]])
    (tmp_path / "x.bin").rename(tmp_path / "X.BIN")
    (tmp_path / "x.idx").rename(tmp_path / "X.IDX")
    nanogpt(tmp_path / "TRAIN.BIN", [5] * 9)
    for name in ("TRAIN.BIN", "X.BIN", "X.*"):
        assert dataset(tmp_path / name).train_batch(0, 1).tokens.tolist() == [[5] * 4]


def test_an_array_that_numpy_saved_is_not_read_as_tokens(tmp_path):
    with (tmp_path / "x.bin").open("wb") as file:
        np.save(file, np.arange(64, dtype=np.uint16))
    with pytest.raises(ValueError, match=r"x\.bin is a NumPy array"):
        dataset(tmp_path / "x.bin")
