"""What a file is, by its name. Its first bytes serve only to refuse a file that is something else."""

import re
from collections.abc import Iterable
from pathlib import Path

BIN, IDX, META = ".bin", ".idx", ".meta.json"

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
RECORDS = {
    **dict.fromkeys(["jsonl", "jsonlines", "ndjson", "ldjson", "jl", "json"], "jsonl"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    **dict.fromkeys(["tsv", "tab"], "tsv"),
    "csv": "csv",
}
# The part that `split` or a sharded writer adds to a name: a.jsonl.00, a.jsonl.aa, a.json-00001-of-00009.
RECORD_NAME = re.compile(rf"\.({'|'.join(RECORDS)})(?:[._-]?(?:\d[\w-]*|a[a-z]|part[\w-]*))?$")
JSON_START = re.compile(r'(\[\s*)?\{\s*"[^"]*"\s*:')  # {"key": or [{"key":
TABLE_HEADER = re.compile(r'[\w".-]*([,;\t][\w".-]*)+\r?\n')  # id,text

UNREADABLE = {
    ".zip .tar .tgz .tbz2 .txz .7z .rar": "an archive; unpack it, and name what it holds",
    ".lz4 .br .lzma .snappy .z": f"compressed in a way that is none of {' '.join(COMPRESSIONS)}; unpack it",
    ".npy .npz": "a NumPy array; write its tokens to a .bin with array.tofile, and set data.token_dtype",
    ".arrow .feather .orc .avro .xls .xlsx .ods .db .sqlite": "a table; save it as Parquet or CSV",
    ".pdf .doc .docx .odt .rtf .epub": "a formatted document; save its text as UTF-8",
    ".pkl .pickle .pt .pth .safetensors .h5": "not text and not a token file; leave it out",
    BIN: "a compressed token file; unpack it",
}
SIGNATURES = {
    b"PK\3\4": "a zip archive; unpack it, and name what it holds",
    b"\x1f\x8b\x08": "compressed with gzip; unpack it, or end its name in .gz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or end its name in .zst",
    b"\xfd7zXZ\0": "compressed with xz; unpack it, or end its name in .xz",
    b"\x93NUMPY": UNREADABLE[".npy .npz"],
    b"%PDF-": "a PDF document; save its text as UTF-8",
    b"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
}


def is_token_file(path: Path) -> bool:
    return path.suffix.lower() == BIN


def beside(path: Path, suffix: str) -> Path:
    """Another file of the set that the `.bin` at `path` belongs to, in the same case."""
    return path.with_name(path.stem + (suffix.upper() if path.suffix.isupper() else suffix))


def file_format(path: Path, stated: str | None = None) -> tuple[str, str | None]:
    """The format and the compression of a raw file. Raises if its name announces one that cannot be read.

    >>> file_format(Path("c4.00001.json.gz")), file_format(Path("a.CSV.07")), file_format(Path("README"))
    (('jsonl', 'gzip'), ('csv', None), ('text', None))
    """
    compression = COMPRESSIONS.get(path.suffix.lower())
    inner = path.with_suffix("") if compression else path
    for suffixes, what in UNREADABLE.items():
        if not stated and inner.suffix.lower() in suffixes.split():
            raise ValueError(f"{path} is {what}")
    records = RECORD_NAME.search(inner.name.lower())
    kind = stated or (RECORDS[records[1]] if records else "text")
    return kind, None if kind == "parquet" else compression  # Parquet is compressed on the inside


def refuse_signature(path: Path, head: bytes) -> None:
    """Raise if a file begins as one of a format that cannot be read."""
    for signature, what in SIGNATURES.items():
        if head.startswith(signature):
            raise ValueError(f"{path} is {what}")


def refuse_misnamed(path: Path, head: bytes, kind: str, text_key: str) -> None:
    """Raise if the first bytes of a raw file, unpacked, show that it is not the `kind` that its name says."""
    refuse_signature(path, head)
    if head.startswith(b"PAR1\x15"):
        raise ValueError(f"{path} is Parquet; end its name in .parquet, or set data.format or --format")
    if head.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise ValueError(f"{path} is UTF-16 or UTF-32; save it as UTF-8")
    if b"\0" in head:
        raise ValueError(
            f"{path} has NUL bytes, so it is UTF-16, an archive or other binary data; save it as UTF-8, "
            f"leave it out, or if it is right as it is, set data.format or --format to {kind}"
        )
    start = head.decode("utf-8-sig", "replace").lstrip()
    header = TABLE_HEADER.match(start)
    has_our_column = header and text_key in re.findall(r"[\w.-]+", header[0])
    if kind == "text" and (JSON_START.match(start) or has_our_column):
        raise ValueError(
            f"{path} begins as JSON or a table does, but its name says plain text; end its name in .jsonl, "
            ".csv or .tsv, or set data.format or --format to jsonl, csv, tsv or text"
        )


def require_records(paths: Iterable[Path], setting: str, stated_format: str | None = None) -> None:
    """Raise if none of the files has keys, so that `setting`, which states one, would go unused."""
    paths = list(paths)
    if all(is_token_file(path) or file_format(path, stated_format)[0] == "text" for path in paths):
        read_as = "tokens" if is_token_file(paths[0]) else "plain text"
        raise ValueError(
            f"{setting} would go unused: {paths[0]} is read as {read_as}, and no other file has records; "
            "leave the key out, or set data.format or --format to jsonl, csv, tsv or parquet"
        )
