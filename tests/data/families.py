"""Small tokenizers of each kind, laid out as the published ones are."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.data.samples import PROSE

OPTIONS = {"vocab_size": 400, "show_progress": False}


def byte_level(special=("<|endoftext|>",)):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=list(special), initial_alphabet=alphabet, **OPTIONS)
    tokenizer.train_from_iterator([PROSE], trainer)
    return tokenizer


def word_piece(start="[CLS]", end="[SEP]"):
    tokenizer = Tokenizer(models.WordPiece())
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    special = ["[PAD]", "[UNK]", start, end, "[MASK]"]
    tokenizer.train_from_iterator([PROSE], trainers.WordPieceTrainer(special_tokens=special, **OPTIONS))
    tokenizer.post_processor = processors.BertProcessing((end, 3), (start, 2))
    tokenizer.enable_truncation(8)  # published tokenizers come with such settings left on
    tokenizer.enable_padding(length=8)
    return tokenizer


def sentence_piece():
    """As Llama 2's: a normalizer marks spaces, unknown characters fall back to bytes, `<s>` comes first."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()]
    )
    trained.train_from_iterator(
        PROSE.encode("ascii", "ignore").decode().split(), trainers.BpeTrainer(**OPTIONS)
    )
    model = json.loads(trained.to_str())["model"]
    special = ["<unk>", "<s>", "</s>", "<turn>"]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocabulary, merges = {piece: i for i, piece in enumerate(pieces)}, list(map(tuple, model["merges"]))
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    )
    tokenizer.add_special_tokens(special)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def unigram():
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    words = sorted({f"▁{word}" for word in PROSE.split()} | set("▁/" + "".join(PROSE.split())))
    tokenizer = Tokenizer(models.Unigram([(t, 0.0) for t in special] + [(w, -5.0) for w in words], unk_id=3))
    tokenizer.add_special_tokens(special)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    frame = [("<s>", 0), ("</s>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=frame)
    return tokenizer


def write_all(root):
    """A folder for each family, by its name."""
    gpt, bert, llama, pieces = byte_level(), word_piece(), sentence_piece(), unigram()
    llama3 = byte_level(["<|begin|>", "<|end|>"])
    llama3.post_processor = processors.TemplateProcessing("<|begin|> $A", special_tokens=[("<|begin|>", 0)])
    size = gpt.get_vocab_size()
    chat = {
        str(size): {"content": "<|im_start|>", "special": True},
        str(size + 1): {"content": "<|im_end|>", "special": True, "rstrip": True},
        str(size + 2): {"content": "<tool>", "special": False},
    }
    config = "tokenizer_config.json"
    layouts = {
        "gpt": (gpt, {}),
        "bert": (bert, {}),
        "unigram": (pieces, {}),
        "llama": (llama, {config: {"eos_token": {"content": "<turn>", "__type": "AddedToken"}}}),
        "llama2": (
            llama,
            {config: {"tokenizer_class": "LlamaTokenizer"}, "config.json": {"model_type": "llama"}},
        ),
        "llama_legacy": (llama, {config: {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}}),
        "mistral": (
            llama,
            {
                config: {"tokenizer_class": "LlamaTokenizer", "eos_token": "</s>"},
                "config.json": {"model_type": "mistral"},
            },
        ),
        "llama3": (llama3, {config: {"tokenizer_class": "TokenizersBackend", "eos_token": "<|end|>"}}),
        "gpt2": (gpt, {config: {"add_prefix_space": True}, "config.json": {"model_type": "gpt2"}}),
        "qwen": (
            gpt,
            {
                config: {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": chat},
                "chat_template.jinja": "{{ messages[0].content }}",
                "additional_chat_templates/tools.jinja": "<tool>",
            },
        ),
        "side_files": (
            gpt,
            {
                config: {"tokenizer_class": "GPT2TokenizerFast", "image_token": "<image>"},
                "added_tokens.json": {"<|im_start|>": size, "<tool>": size + 1},
                "special_tokens_map.json": {
                    "eos_token": {"content": "<|im_end|>", "lstrip": True},
                    "pad_token": "<pad>",
                    "additional_special_tokens": ["<|im_start|>", "<turn>"],
                },
            },
        ),
        "bert_cased": (bert, {config: {"do_lower_case": False}, "config.json": {"model_type": "bert"}}),
        "bert_renamed": (
            word_piece("<go>", "<stop>"),
            {config: {"sep_token": "<stop>", "mask_token": "[MASK]"}},
        ),
        "xlm": (pieces, {config: {"tokenizer_class": "XLMRobertaTokenizer"}}),
    }
    for name, (tokenizer, files) in layouts.items():
        (root / name).mkdir()
        tokenizer.save(str(root / name / "tokenizer.json"))
        for file, content in files.items():
            (root / name / file).parent.mkdir(exist_ok=True)
            (root / name / file).write_text(content if isinstance(content, str) else json.dumps(content))
    return {name: str(root / name) for name in layouts}
