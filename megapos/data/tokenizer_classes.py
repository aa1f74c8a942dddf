"""What the tokenizer classes of transformers 5 change in a `tokenizer.json`.

`AutoTokenizer` chooses a class by the folder's configs. Most classes keep only the file's vocabulary, and
put steps of their own around it. The common ones are described here, so that their ids can be had without
importing transformers. Any other class is taken to run the file as it is.
"""

from typing import Any

Settings = dict[str, Any]

GENERIC = "PreTrainedTokenizerFast"  # runs the file as it is, and is the name that transformers 4 and 5 know
NEW_GENERIC = "TokenizersBackend"  # the name that transformers 5 saves it by, and that 4 cannot load

ALIASES = {
    NEW_GENERIC: GENERIC,
    "PreTrainedTokenizer": GENERIC,
    "BartTokenizer": "RobertaTokenizer",
    "DistilBertTokenizer": "BertTokenizer",
    "ElectraTokenizer": "BertTokenizer",
}
# The class of a model whose configs name none.
MODEL_TYPES = {
    "BertTokenizer": ("bert", "megatron-bert", "distilbert", "electra"),
    "GPT2Tokenizer": ("gpt2", "gpt_neo", "gptj", "opt", "phi"),
    "GPTNeoXTokenizer": ("gpt_neox", "olmo"),
    "GemmaTokenizer": ("gemma", "gemma2", "gemma3_text"),
    "Qwen2Tokenizer": ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    "RobertaTokenizer": ("roberta", "bart"),
    "T5Tokenizer": ("t5",),
    "XLMRobertaTokenizer": ("xlm-roberta",),
}
# These models get the generic class, whichever their configs name.
ALWAYS_GENERIC = ("mistral", "ministral", "mixtral", "modernbert", "phi3", "olmo2", "granite")

_END = "<|endoftext|>"
_ROBERTA = {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "sep": "</s>", "pad": "<pad>", "cls": "<s>"}
# The tokens that a class names where the configs are silent.
DEFAULT_TOKENS = {
    "BertTokenizer": {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"},
    "GPT2Tokenizer": {"bos": _END, "eos": _END, "unk": _END},
    "GPTNeoXTokenizer": {"bos": _END, "eos": _END, "unk": _END, "pad": "<|padding|>"},
    "GemmaTokenizer": {"bos": "<bos>", "eos": "<eos>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"},
    "LlamaTokenizer": {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
    "Qwen2Tokenizer": {"eos": _END, "unk": _END, "pad": _END},
    "RobertaTokenizer": _ROBERTA | {"mask": "<mask>"},
    "T5Tokenizer": {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"},
    "XLMRobertaTokenizer": _ROBERTA | {"mask": "<mask>"},
}
# The named tokens that a class puts before and after a text, whatever the file says.
FRAMES = {
    "BertTokenizer": (["cls_token"], ["sep_token"]),
    "GPTNeoXTokenizer": ([], []),
    "RobertaTokenizer": (["cls_token"], ["sep_token"]),
    "T5Tokenizer": ([], ["eos_token"]),
    "XLMRobertaTokenizer": (["bos_token"], ["eos_token"]),
}
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


def choose_class(config: Settings, model_config: Settings, byte_level: bool) -> str:
    """The class for a `tokenizer_config.json` beside a `config.json`, given the kind of vocabulary."""
    model_type = model_config.get("model_type")
    usual = next((name for name, types in MODEL_TYPES.items() if model_type in types), GENERIC)
    stated = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    if model_type in ALWAYS_GENERIC:
        return GENERIC
    if not stated or model_type == "qwen2":
        return usual
    name = str(stated).removesuffix("Fast")
    return GENERIC if name == "LlamaTokenizer" and byte_level else ALIASES.get(name, name)


def rebuild(backend: Any, class_name: str, config: Settings) -> None:
    """Give a `tokenizers.Tokenizer` the steps that the class puts around its vocabulary."""
    from tokenizers import Regex, decoders, normalizers, pre_tokenizers

    prefix_space = config.get("add_prefix_space")
    match class_name:
        case "GPT2Tokenizer" | "RobertaTokenizer" | "GPTNeoXTokenizer":
            backend.normalizer = normalizers.NFC() if class_name == "GPTNeoXTokenizer" else None
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
            backend.decoder = decoders.ByteLevel()
        case "Qwen2Tokenizer":
            backend.normalizer = normalizers.NFC()
            words = pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated")
            letters = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space), use_regex=False)
            backend.pre_tokenizer = pre_tokenizers.Sequence([words, letters])
            backend.decoder = decoders.ByteLevel()
        case "LlamaTokenizer":
            steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
            scheme = "never"
            if prefix_space is not False:
                scheme = "always" if config.get("legacy") else "first"
                steps.append(decoders.Strip(content=" ", left=1))
            backend.normalizer = None
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
            backend.decoder = decoders.Sequence(steps)
            backend.model.byte_fallback = backend.model.fuse_unk = True
        case "BertTokenizer":
            backend.normalizer = normalizers.BertNormalizer(
                handle_chinese_chars=config.get("tokenize_chinese_chars", True),
                strip_accents=config.get("strip_accents"),
                lowercase=config.get("do_lower_case", True),
            )
            backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
            backend.decoder = decoders.WordPiece()
        case "T5Tokenizer" | "XLMRobertaTokenizer":
            scheme = "never" if prefix_space is False and class_name != "T5Tokenizer" else "always"
            normalizer = backend.normalizer
            parts: Any = normalizer if isinstance(normalizer, normalizers.Sequence) else [normalizer]
            backend.normalizer = next((p for p in parts if isinstance(p, normalizers.Precompiled)), None)
            marks = pre_tokenizers.Metaspace(prepend_scheme=scheme)
            backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marks])
            backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
