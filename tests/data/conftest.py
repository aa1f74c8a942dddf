import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.data.samples import PROSE


@pytest.fixture(autouse=True)
def _private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture(scope="session")
def small_tokenizers(tmp_path_factory):
    """A folder for each of the three families: `gpt`, `bert` and `llama`."""
    gpt = Tokenizer(models.BPE())
    gpt.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    gpt.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"vocab_size": 400, "show_progress": False}
    gpt.train_from_iterator(
        [PROSE], trainers.BpeTrainer(special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, **options)
    )

    bert = Tokenizer(models.WordPiece())
    bert.normalizer = normalizers.BertNormalizer()
    bert.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    bert.train_from_iterator([PROSE], trainers.WordPieceTrainer(special_tokens=special, **options))
    bert.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    bert.enable_truncation(8)  # published tokenizers come with such settings left on
    bert.enable_padding(length=8)

    llama = Tokenizer(models.BPE(unk_token="<unk>"))
    llama.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation(), pre_tokenizers.Split("\n", "isolated")]
    )
    llama.train_from_iterator(
        [PROSE.replace("\r", "").replace("\t", " ")],
        trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>", "<turn>"], **options),
    )
    llama.pre_tokenizer = None  # as in Llama 2, whose normalizer puts a space before every text
    llama.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])

    folders = {}
    for name, tokenizer in {"gpt": gpt, "bert": bert, "llama": llama}.items():
        folders[name] = tmp_path_factory.mktemp(name)
        tokenizer.save(str(folders[name] / "tokenizer.json"))
    (folders["llama"] / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<turn>"}}))
    return {name: str(folder) for name, folder in folders.items()}
