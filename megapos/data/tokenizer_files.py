"""A tokenizer's files: which they are, what `AutoTokenizer` makes of them, and how they are passed on."""

import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from megapos.hub import open_repository

from .tokenizer_classes import DEFAULT_TOKENS, GENERIC, NEW_GENERIC, Settings, choose_class, rebuild

DEFINITION, CONFIG, MODEL_CONFIG = "tokenizer.json", "tokenizer_config.json", "config.json"
TOKEN_MAP, ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
# Where there is no config.json, CONFIG has to name the class. This copy lets an export undo that.
ORIGINAL_CONFIG = "tokenizer_config.original.json"
TEMPLATE, TEMPLATE_FOLDER = "chat_template.jinja", "additional_chat_templates"
END_OF_TURN = "end_of_turn"  # our key in CONFIG for the token at which a chat model was taught to stop
FILES = (
    *(DEFINITION, CONFIG, ORIGINAL_CONFIG, TOKEN_MAP, ADDED_TOKENS),
    *(TEMPLATE, "chat_template.json", "vocab.json", "vocab.txt", "merges.txt", "tekken.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model"),
)

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
EXTRA, OLD_EXTRA = "extra_special_tokens", "additional_special_tokens"
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class TokenizerFiles:
    """The content of each file by its name, and the `config.json` that lay beside them."""

    content: dict[str, bytes]
    model_config: Settings

    @classmethod
    def read(cls, name: str) -> "TokenizerFiles":
        """From a folder or the hub."""
        repository = open_repository(name)
        paths = {file: repository.find(file) for file in (*FILES, *repository.files(TEMPLATE_FOLDER))}
        if not paths[DEFINITION]:
            raise ValueError(f"it has no {DEFINITION}; transformers' save_pretrained writes one")
        content = {file: path.read_bytes() for file, path in paths.items() if path}
        return cls(content, repository.read_object(MODEL_CONFIG) or {})

    @cached_property
    def definition(self) -> str:
        return self.content[DEFINITION].decode("utf-8-sig")

    def object(self, file: str) -> Settings:
        """The JSON object in a file. A file that is not there is an empty one."""
        try:
            value = json.loads(self.content.get(file, b"{}"))
        except ValueError as error:
            raise ValueError(f"it has an invalid {file}: {error}") from None
        if not isinstance(value, dict):
            raise ValueError(f"it has an invalid {file}, which must hold a JSON object")
        return value

    @cached_property
    def class_name(self) -> str:
        return self._class_for(self.object(CONFIG), self.model_config)

    @cached_property
    def settings(self) -> Settings:
        """The class's named tokens, with the files that count for `AutoTokenizer` on top."""
        defaults = {f"{role}_token": token for role, token in DEFAULT_TOKENS.get(self.class_name, {}).items()}
        return defaults | self.object(CONFIG) | self._token_map

    @cached_property
    def _token_map(self) -> Settings:
        """It counts only beside an older kind of config."""
        return {} if "added_tokens_decoder" in self.object(CONFIG) else self.object(TOKEN_MAP)

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """Such as `{"eos_token": "</s>"}`."""
        return {role: _spelling(self.settings[role]) for role in ROLES if self.settings.get(role)}

    @property
    def chat_template(self) -> str | None:
        """The file of that name goes before the config, which may hold several templates by name."""
        if TEMPLATE in self.content:
            return self.content[TEMPLATE].decode("utf-8-sig")
        stated = self.object(CONFIG).get("chat_template")
        if isinstance(stated, list):
            stated = {entry["name"]: entry["template"] for entry in stated}
        return stated.get("default") if isinstance(stated, dict) else stated

    def with_chat_template(self, template: str) -> "TokenizerFiles":
        return replace(self, content=self.content | {TEMPLATE: template.encode()})

    def with_end_of_turn(self, token: str) -> "TokenizerFiles":
        content = {name: data for name, data in self.content.items() if name != ORIGINAL_CONFIG}
        return replace(self, content=content | {CONFIG: _json(self.object(CONFIG) | {END_OF_TURN: token})})

    def declares_only(self, tokens: Collection[str]) -> bool:
        """Whether the files beside `tokenizer.json` declare no token but these."""
        declared = [*self._special_tokens(), *self._numbered_tokens(known=())]
        return all(_spelling(token) in tokens for token in declared)

    def backend_as_written(self) -> Any:
        """The `tokenizers.Tokenizer` of `tokenizer.json` alone, which never cuts or pads a text."""
        import tokenizers

        try:
            backend = tokenizers.Tokenizer.from_str(self.definition)
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"it has an invalid {DEFINITION}: {error}") from None
        backend.no_truncation()
        backend.no_padding()
        if isinstance(backend.model, tokenizers.models.BPE):
            backend.model.dropout = None  # or a text would get other ids each time
        return backend

    def backend(self) -> Any:
        """The `tokenizers.Tokenizer` that `AutoTokenizer` runs, with the tokens that other files declare."""
        backend, settings = self.backend_as_written(), self.settings
        rebuild(backend, self.class_name, settings)
        numbered = self._numbered_tokens(known=backend.get_added_tokens_decoder())
        backend.add_tokens([_added_token(token) for token in numbered])
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        missing = [token for token in self._special_tokens() if _spelling(token) not in known]
        backend.add_special_tokens([_added_token(token, special=True) for token in missing])
        backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
        return backend

    def save(self, folder: Path, named_tokens: dict[str, str], extra: Settings) -> None:
        """Write every file as it was, but for settings without which transformers would read it wrongly.

        Args:
            folder: if it has a `config.json`, the tokenizer is made to suit that model.
            named_tokens, extra: tokens and other settings that the configs must have.
        """
        folder.mkdir(parents=True, exist_ok=True)
        model_config = open_repository(folder).read_object(MODEL_CONFIG) or {}
        content = dict(self.content)
        original = content.pop(ORIGINAL_CONFIG, content.get(CONFIG))
        renamed = {
            role: token for role, token in named_tokens.items() if self.named_tokens.get(role) != token
        }
        config = self.object(CONFIG) | renamed | extra
        if renamed.keys() & self.object(TOKEN_MAP).keys():
            content[TOKEN_MAP] = _json(self.object(TOKEN_MAP) | renamed)

        if config.get("tokenizer_class") in (None, NEW_GENERIC) or not self._suits(config, model_config):
            config["tokenizer_class"] = self.class_name
        if not self._suits(config, model_config):  # this model overrules the class, so spell out its work
            content[DEFINITION] = self.backend().to_str().encode()
            config |= self.named_tokens | renamed | {"tokenizer_class": GENERIC}
        if model_config:
            config |= self._input_names(config, model_config)
        content[CONFIG] = _json(config)

        before = json.loads(original or "{}")
        if original and before | {"tokenizer_class": config["tokenizer_class"]} == config:
            class_is_implied = bool(model_config) and self._suits(before, model_config)
            if before == config or (class_is_implied and before.get("tokenizer_class") != NEW_GENERIC):
                content[CONFIG] = original
            elif not model_config:
                content[ORIGINAL_CONFIG] = original

        for stale in (*FILES, *open_repository(folder).files(TEMPLATE_FOLDER)):  # of an earlier tokenizer
            if stale not in content:
                (folder / stale).unlink(missing_ok=True)
        for file, data in content.items():
            (folder / file).parent.mkdir(exist_ok=True)
            (folder / file).write_bytes(data)

    def _suits(self, config: Settings, model_config: Settings) -> bool:
        """Whether `AutoTokenizer` would choose our class from these configs."""
        return self._class_for(config, model_config) == self.class_name

    def _class_for(self, config: Settings, model_config: Settings) -> str:
        return choose_class(config, model_config, byte_level='"ByteLevel"' in self.definition)

    def _input_names(self, config: Settings, model_config: Settings) -> Settings:
        """Token types must not reach a GPT-2, which would add their embeddings to those of the tokens."""
        takes_types = model_config.get("type_vocab_size", 0) > 1
        if "model_input_names" in config:
            is_right = takes_types or "token_type_ids" not in config["model_input_names"]
        elif config["tokenizer_class"] == GENERIC:
            is_right = False  # transformers 4 gives token types, and 5 does not
        else:
            is_right = takes_types or self.class_name != "BertTokenizer"
        types = ["token_type_ids"] if takes_types else []
        return {} if is_right else {"model_input_names": ["input_ids", *types, "attention_mask"]}

    def _numbered_tokens(self, known: Collection[int]) -> list[Settings]:
        """The tokens that are declared with an id beside `tokenizer.json`, in the order of their ids."""
        if "added_tokens_decoder" in self.settings:
            by_id = {int(number): token for number, token in self.settings["added_tokens_decoder"].items()}
        else:
            special = set(map(_spelling, self._special_tokens()))
            by_id = {
                number: {"content": token, "special": token in special}
                for token, number in self.object(ADDED_TOKENS).items()
                if number not in known
            }
        return [by_id[number] for number in sorted(by_id)]

    def _special_tokens(self) -> list[str | Settings]:
        """Those with a usual role, those with a role of the model's own, and those with none."""
        settings = self.settings
        tokens = [settings.get(role) for role in ROLES]
        tokens += [value for key, value in settings.items() if key.endswith("_token") and key not in ROLES]
        config, token_map = self.object(CONFIG), self._token_map
        listed: list[str | Settings] = []
        for extra in (config.get(EXTRA) or config.get(OLD_EXTRA), token_map.get(EXTRA)):
            if isinstance(extra, dict):
                tokens += extra.values()
            else:
                listed += extra or []
        tokens += listed or token_map.get(OLD_EXTRA) or []
        return [token for token in tokens if token and isinstance(token, str | dict)]


def _spelling(token: str | Settings) -> str:
    return token.get("content", "") if isinstance(token, dict) else token


def _added_token(token: str | Settings, **flags: bool) -> Any:
    from tokenizers import AddedToken

    stated = {flag: token[flag] for flag in TOKEN_FLAGS if flag in token} if isinstance(token, dict) else {}
    return AddedToken(_spelling(token), **(stated | flags))


def _json(value: Settings) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()
