"""Measures the data path: `python scripts/bench/data.py [speed memory start batches]`."""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import tokenizers

from megapos.data.config import DataConfig
from megapos.data.dataset import Dataset
from megapos.data.default_corpus import default_corpus
from megapos.data.indexed import write_index
from megapos.data.prepare import prepare
from megapos.data.tokenizer import load_tokenizer

MB = 10**6

# VmHWM, because ru_maxrss starts from the size of the process that forked us.
PEAK_MEMORY = """
import pathlib, sys
from megapos.train.cli import main
main(["prepare", *sys.argv[1:]])
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""

FIRST_BATCH = """
import sys, time, torch
start = time.perf_counter()
from megapos.data.config import DataConfig
from megapos.data.dataset import Dataset, tokenizer_for
config = DataConfig(train=sys.argv[1], tokenizer="bytes", isolate_documents=True, cache_dir=sys.argv[2])
data = Dataset(config, tokenizer_for(config), context=1024, masked=False, seed=0, vocab_size=50257)
data.train_batch(10**9, 512)
print(time.perf_counter() - start)
"""


def write_corpus(path: Path, size: int) -> Path:
    """At least `size` bytes of the default corpus over and over, as JSON Lines or as one text."""
    lines = default_corpus(path.parent).read_text().splitlines(keepends=True)
    text = "".join(lines if path.suffix == ".jsonl" else (json.loads(line)["text"] for line in lines))
    with path.open("wb") as file:
        while file.tell() < size:
            file.write(text.encode())
    return path


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def last_number(script: str, *arguments: object) -> float:
    """Run `script` in a new Python, and return the last thing that it prints."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1])


def speed(folder: Path, args: argparse.Namespace) -> None:
    """`prepare`, from file to file, against the bare tokenizer on texts that are in memory already."""
    source = write_corpus(folder / "speed.jsonl", 20 * MB)
    texts = [json.loads(line)["text"] for line in source.read_text().splitlines()]
    ours = load_tokenizer(args.tokenizer)
    theirs = tokenizers.Tokenizer.from_str(ours.definition)

    def bare(encode: Callable) -> None:
        for first in range(0, len(texts), 1000):
            for encoding in encode(texts[first : first + 1000], add_special_tokens=False):
                _ = encoding.ids

    contenders = {
        "prepare": lambda: prepare([source], folder / "speed.bin", ours, quiet=True),
        "encode_batch": lambda: bare(theirs.encode_batch),
        "encode_batch_fast": lambda: bare(theirs.encode_batch_fast),
    }
    rounds = [{name: seconds(work) for name, work in contenders.items()} for _ in range(args.rounds)]
    for name in contenders:
        rate = source.stat().st_size / MB / statistics.median(times[name] for times in rounds)
        ratios = sorted(times[name] / times["prepare"] for times in rounds)
        spread = f"{statistics.median(ratios):.0%} of it ({ratios[0]:.0%} to {ratios[-1]:.0%})"
        print(f"{name}: {rate:.1f} MB/s" + ("" if name == "prepare" else f"; prepare runs at {spread}"))


def memory(folder: Path, args: argparse.Namespace) -> None:
    """The peak resident memory of `megapos prepare`, on 50 MB and on 500 MB."""
    for suffix, tokenizer in ((".jsonl", args.tokenizer), (".txt", "bytes")):
        peaks = []
        for size in (50 * MB, 500 * MB):
            source = write_corpus(folder / f"memory{suffix}", size)
            kib = last_number(PEAK_MEMORY, source, "--output", folder / "memory", "--tokenizer", tokenizer)
            peaks.append(kib / 1024)
        print(f"{suffix}, {tokenizer}: {peaks[0]:.0f} MiB on 50 MB, {peaks[1]:.0f} MiB on 500 MB")


def start(folder: Path, args: argparse.Namespace) -> None:
    """From opening a sparse file of ten billion tokens to a batch of 512 x 1024, torch's import aside."""
    for name in ("nanogpt", "megatron"):
        path = folder / f"{name}.bin"
        path.touch()
        os.truncate(path, 2 * 10**10)
        if name == "megatron":
            with tempfile.TemporaryFile(dir=folder) as ends:
                np.arange(1000, 10**10 + 1, 1000).tofile(ends)
                ends.seek(0)
                write_index(path, np.dtype("<u2"), ends)
        first, later = (last_number(FIRST_BATCH, path, folder / "cache") for _ in range(2))
        print(f"{name}: first batch in {first:.2f} s, and in {later:.2f} s once its hash is remembered")


def batches(folder: Path, args: argparse.Namespace) -> None:
    """Batches of 256 x 512, from a prepared corpus and from its tokens with no index."""
    tokenizer = load_tokenizer("google-bert/bert-base-uncased")
    prepare([write_corpus(folder / "text.jsonl", 10 * MB)], folder / "indexed.bin", tokenizer, quiet=True)
    shutil.copy(folder / "indexed.bin", folder / "bare.bin")
    for name, masked in itertools.product(("indexed", "bare"), (False, True)):
        config = DataConfig(str(folder / f"{name}.bin"), tokenizer=tokenizer.name, cache_dir=str(folder))
        data = Dataset(config, tokenizer, context=512, masked=masked, seed=0, vocab_size=tokenizer.vocab_size)
        times = [seconds(partial(data.train_batch, 256 * step, 256)) for step in range(10 * args.rounds)]
        rate = 256 * 512 / statistics.median(times) / 1e6
        print(f"{name}, {'BERT' if masked else 'GPT'}: {rate:.1f} million tokens a second")


def main() -> None:
    parts = {part.__name__: part for part in (speed, memory, start, batches)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--rounds", type=int, default=5, help="of the speed comparison, which alternates")
    args = parser.parse_args()
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    for name in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), args)


if __name__ == "__main__":
    main()
