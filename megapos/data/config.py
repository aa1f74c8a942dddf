"""The `data.` settings of a run."""

from dataclasses import dataclass, field
from typing import Any

FORMATS = ("text", "jsonl", "csv", "tsv", "parquet")
SPECIAL_TOKEN_RULES = ("parse", "text")
LABEL_TYPES = ("class", "number")
TOKEN_DTYPES = ("uint8", "uint16", "uint32", "int16", "int32", "int64")


@dataclass(frozen=True)
class TextOptions:
    """How raw files become tokens. Each field is the `DataConfig` setting of the same name."""

    text_key: str = "text"
    format: str | None = None
    special_tokens: str = "parse"
    start_token: bool = True


@dataclass
class DataConfig:
    """What to train on, and how to turn it into batches."""

    train: Any = None
    """A file, folder, glob or Megatron prefix; a list of these, read as one corpus; or a blend that puts a
    weight before each entry, as in `[0.7, web, 0.3, books]`. None is the documentation inside Python."""

    val: Any = None
    """Validation data, in the same forms. None holds out the end of each training corpus."""

    val_fraction: float | None = None
    """The share of each corpus held out when `val` is None. None is 2%, up to a million tokens."""

    val_samples: int | None = None
    """Validate on at most this many windows, spread evenly over the split. None covers all of it."""

    tokenizer: str | None = None
    """`bytes`, a hub name or a folder. None is the one recorded beside a prepared file, or else `bytes`."""

    end_of_text: str | None = None
    """The token that ends each document. None is the one that the tokenizer names."""

    text_key: str = "text"
    """The JSON key, or the CSV, TSV or Parquet column, that holds the text."""

    pair_key: str | None = None
    """For `task=classify`, the key or the column of a second text, such as a hypothesis."""

    label_key: str = "label"
    """For `task=classify`, that of the label. In a table with no header, all three are numbers from 1."""

    label_type: str | None = None
    """A label is a `class`, or a `number` to regress on. None regresses if some label has a fraction."""

    isolate_documents: bool | None = None
    """Restart attention and positions at each document. None is on for masked LM and off for causal LM."""

    mask_rate: float = 0.15
    """The share of tokens that masked LM predicts."""

    cache_dir: str | None = None
    """Where tokenized text is kept. None is `$XDG_CACHE_HOME/megapos`, or else `~/.cache/megapos`."""

    format: str | None = None
    """`text`, `jsonl`, `csv`, `tsv` or `parquet`, for all the raw files. None goes by each file's name."""

    special_tokens: str = "parse"
    """What a special token is where the text spells one: that token (`parse`), or ordinary `text`."""

    start_token: bool = True
    """Begin each document as the tokenizer begins a text, for example with Llama's `<s>`."""

    token_dtype: str | None = None
    """The type of the tokens in a `.bin` file that has no header. None is `uint16`."""

    _target_: str | None = None
    """Your own dataset class, with `__len__` and `__getitem__`, in place of `train`."""

    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for `_target_`."""

    val_args: dict[str, Any] = field(default_factory=dict)
    """Arguments that replace some of `args`, to build `_target_` a second time for validation."""

    @property
    def text_options(self) -> TextOptions:
        return TextOptions(self.text_key, self.format, self.special_tokens, self.start_token)

    def check(self) -> None:
        """Raise ValueError for a value that is out of range."""
        for key, choices in (
            ("format", (None, *FORMATS)),
            ("label_type", (None, *LABEL_TYPES)),
            ("special_tokens", SPECIAL_TOKEN_RULES),
            ("token_dtype", (None, *TOKEN_DTYPES)),
        ):
            if getattr(self, key) not in choices:
                raise ValueError(
                    f"data.{key}={getattr(self, key)} must be one of {', '.join(filter(None, choices))}"
                )
        if self.val_fraction is not None and not 0 < self.val_fraction < 1:
            raise ValueError(
                f"data.val_fraction={self.val_fraction} must lie above 0 and below 1; "
                "for the shortest validation, set data.val_samples=1"
            )
        if self.val_samples is not None and self.val_samples < 1:
            raise ValueError(f"data.val_samples={self.val_samples} must be 1 or more, or null for no cap")
        if not 0 < self.mask_rate <= 1:
            raise ValueError(f"data.mask_rate={self.mask_rate} must lie above 0 and at most 1; BERT has 0.15")
