"""Sliding windows in a `config.json`: how wide they are, and which layers have one."""

from megapos.layers.architecture import Architecture
from megapos.models.huggingface.family import ConfigJson, Translation, Values, show, typed

FIELDS = ("window", "window_pattern")
LETTERS = {"sliding_attention": "L", "full_attention": "G"}


def _stated_letters(config: ConfigJson, layers: int) -> str | None:
    """A letter for each layer, if the config lists them."""
    if (types := config.get("layer_types")) is None:
        return None
    if not isinstance(types, list) or len(types) != layers or any(one not in list(LETTERS) for one in types):
        choices = " or ".join(LETTERS)
        raise ValueError(f"{show('layer_types', types)} must give {choices} for each of {layers} layers")
    return "".join(LETTERS[one] for one in types)


def _shortest_pattern(letters: str) -> str:
    """
    >>> _shortest_pattern("GLLGLLG")
    'GLL'
    """
    return next(letters[:size] for size in range(1, len(letters) + 1) if letters.startswith(letters[size:]))


def _layer_types(architecture: Architecture) -> list[str]:
    windows = map(architecture.window_of, range(architecture.layers))
    return ["sliding_attention" if window else "full_attention" for window in windows]


def has_one_layer_type(architecture: Architecture) -> bool:
    return len(set(_layer_types(architecture))) == 1


def _causal_window(config: ConfigJson, values: Values, letters: str) -> Values:
    """A window that covers all positions is none."""
    if (stated := config.get("sliding_window", 4096)) is None or "L" not in letters:
        return {}
    if (window := typed("sliding_window", stated, "window")) >= values["max_positions"]:
        return {}
    return {"window": window, "window_pattern": _shortest_pattern(letters)}


def _read_mistral(config: ConfigJson, values: Values) -> Values:
    return _causal_window(config, values, _stated_letters(config, values["layers"]) or "L")


def _write_mistral(architecture: Architecture) -> ConfigJson:
    return {"sliding_window": architecture.window_of(0) or None}


def _write_ministral(architecture: Architecture) -> ConfigJson:
    return {"sliding_window": architecture.window or None, "layer_types": _layer_types(architecture)}


def _read_qwen(config: ConfigJson, values: Values) -> Values:
    """Without `layer_types`, the layers from `max_window_layers` on have the window."""
    if not config.get("use_sliding_window"):
        return {}
    if (letters := _stated_letters(config, values["layers"])) is None:
        if type(first := config.get("max_window_layers", 28)) is not int:
            raise ValueError(f"{show('max_window_layers', first)} must be an integer")
        letters = "".join("L" if layer >= first else "G" for layer in range(values["layers"]))
    return _causal_window(config, values, letters)


def _write_qwen(architecture: Architecture) -> ConfigJson:
    return {"use_sliding_window": True} | _write_ministral(architecture) if architecture.window else {}


def _read_modernbert(config: ConfigJson, values: Values) -> Values:
    """`local_attention` counts the tokens on both sides together, and `sliding_window` those on one."""
    if (letters := _stated_letters(config, values["layers"])) is None:
        period = typed("global_attn_every_n_layers", config.get("global_attn_every_n_layers", 3), "layers")
        letters = "".join("L" if layer % period else "G" for layer in range(values["layers"]))
    if "L" not in letters:
        return {"window_position_base": 0.0}
    if "sliding_window" in config:
        each_side = typed("sliding_window", config["sliding_window"], "window")
    else:
        each_side = typed("local_attention", config.get("local_attention", 128), "window") // 2
    return {"window": each_side + 1, "window_pattern": _shortest_pattern(letters)}


def _write_modernbert(architecture: Architecture) -> ConfigJson:
    types = _layer_types(architecture)
    global_layers = [layer for layer, one in enumerate(types) if one == "full_attention"]
    period = global_layers[1] if len(global_layers) > 1 else len(types)
    # Transformers 4 knows only the period. Where there is none, null makes it fail rather than guess.
    is_periodic = global_layers == list(range(0, len(types), period))
    config: ConfigJson = {"layer_types": types, "global_attn_every_n_layers": period if is_periodic else None}
    if architecture.window:
        config["local_attention"] = max(2 * (architecture.window - 1), 1)
    return config


_KEYS = ("sliding_window", "layer_types")
MISTRAL = Translation(FIELDS, _KEYS, _read_mistral, _write_mistral)
MINISTRAL = Translation(FIELDS, _KEYS, _read_mistral, _write_ministral)
QWEN = Translation(FIELDS, (*_KEYS, "use_sliding_window", "max_window_layers"), _read_qwen, _write_qwen)
MODERNBERT = Translation(
    FIELDS, (*_KEYS, "local_attention", "global_attn_every_n_layers"), _read_modernbert, _write_modernbert
)
