"""Small corpora in each format, and short ways to open them."""

import json
import warnings

import numpy as np
import torch
from megapos.train.commands.prepare import main

from megapos.data.config import DataConfig
from megapos.data.dataset import Dataset, tokenizer_for
from megapos.data.indexed import open_token_file

END, MASK = 256, 257  # of the bytes tokenizer

PROSE = (
    "The quick brown fox doesn't jump over 1234 lazy dogs.\n\nIt naps,  then eats café crème;\r\n"
    "    indented_code_\n= [x <y> | z]\t \n東京は大きい。小さい\uff0c猫 🙂 and the story ends there.\n"
)


def json_lines(path, texts, key="text"):
    path.write_text("".join(json.dumps({"id": 0, key: text}) + "\n" for text in texts))
    return str(path)


def nanogpt(path, tokens):
    np.asarray(tokens, "<u2").tofile(path)
    return str(path)


def llmc(path, tokens, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(tokens)
    path.write_bytes(header.tobytes() + np.asarray(tokens, dtype).tobytes())
    return str(path)


def megatron(prefix, documents, dtype=np.int32):
    """Write `documents`, each a list of sequences, with Megatron-Core's builder."""
    with warnings.catch_warnings(action="ignore"):  # about its optional GPU packages
        from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    prefix = str(prefix).removesuffix(".bin")
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for document in documents:
        for sequence in document:
            builder.add_item(torch.tensor(sequence, dtype=torch.int64))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return prefix


def prepared(prefix, *arguments):
    """Run `megapos prepare`, and return the tokens that it wrote."""
    main([*map(str, arguments), "--output", str(prefix)])
    return open_token_file(prefix.with_name(prefix.name + ".bin")).tokens.tolist()


def byte_tokens(texts):
    return [token for text in texts for token in [*text.encode(), END]]


def dataset(train, *, context=4, masked=False, seed=0, vocab_size=65536, **settings):
    config = DataConfig(train=train, **settings)
    tokenizer = tokenizer_for(config)
    return Dataset(config, tokenizer, context=context, masked=masked, seed=seed, vocab_size=vocab_size)
