"""Rotary positions in a `config.json`.

Transformers 4 has the base at the top and the scaling in `rope_scaling`. Version 5 nests both in
`rope_parameters`, and reads either form. So import reads both, and export writes that of version 4.
"""

from functools import partial

from megapos.layers.architecture import USUAL_FAST_TURNS, USUAL_SLOW_TURNS, Architecture
from megapos.layers.rotary import yarn_amplitude
from megapos.models.extension import BASES, SCALING
from megapos.models.huggingface.family import ConfigJson, Translation, Values, show, typed

ORIGINAL = "original_max_position_embeddings"
KEYS = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor", ORIGINAL)
# The keys of the slow and of the fast turns.
TURN_KEYS = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}
# ModernBERT's types of layer, each with our field, and the key and the default of its base.
LAYER_BASES = {
    "full_attention": ("position_base", "global_rope_theta", 160000.0),
    "sliding_attention": ("window_position_base", "local_rope_theta", 10000.0),
}


def _object(config: ConfigJson, key: str) -> ConfigJson:
    settings = config.get(key) or {}
    if not isinstance(settings, dict):
        raise ValueError(f"{show(key, settings)} must be an object")
    return settings


def _read_scaling(key: str, rope: ConfigJson, max_positions: int) -> Values:
    """`rope` holds the settings that the config has under `key`."""
    try:
        return _scaling(rope, max_positions)
    except ValueError as error:
        raise ValueError(f"{show(key, rope)} is not supported: {error}") from None


def _scaling(rope: ConfigJson, max_positions: int) -> Values:
    if any(isinstance(value, dict) for value in rope.values()):
        raise ValueError("this family's layers must all have the same rotary positions")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default" or (kind == "dynamic" and rope.get("factor") == 1):
        return {}
    if kind not in ("linear", "llama3", "yarn"):
        raise ValueError("its type must be default, linear, llama3 or yarn")
    original = typed(ORIGINAL, rope.get(ORIGINAL, max_positions), "rotary_original_positions")
    factor = rope.get("factor")
    if kind == "yarn" and factor is None:
        factor = max_positions / original
    factor = typed("factor", factor, "rotary_factor")
    values = {"rotary_scaling": kind, "rotary_factor": factor}
    if kind != "linear":
        values["rotary_original_positions"] = original
        usual = {"rotary_slow_turns": USUAL_SLOW_TURNS, "rotary_fast_turns": USUAL_FAST_TURNS[kind]}
        for key, (name, default) in zip(TURN_KEYS[kind], usual.items(), strict=True):
            if (turns := typed(key, rope.get(key) or default, name)) != default:
                values[name] = turns
    if kind == "yarn":
        if rope.get("truncate", True) is not True:
            raise ValueError("truncate must be true")
        if (amplitude := _amplitude(rope, factor)) != yarn_amplitude(factor):
            values["rotary_amplitude"] = amplitude
    changes_nothing = factor == 1 and "rotary_amplitude" not in values
    return {} if changes_nothing else values


def _amplitude(rope: ConfigJson, factor: float) -> float:
    if rope.get("attention_factor") is not None:
        return typed("attention_factor", rope["attention_factor"], "rotary_amplitude")
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (typed(key, rope[key], "rotary_amplitude") for key in ("mscale", "mscale_all_dim"))
        return yarn_amplitude(factor, above) / yarn_amplitude(factor, below)
    return yarn_amplitude(factor)


def _write_scaling(architecture: Architecture) -> ConfigJson:
    kind = architecture.rotary_scaling
    if kind == "none":
        return {}
    rope = {"rope_type": kind, "factor": float(architecture.rotary_factor)}
    if kind != "linear":
        rope[ORIGINAL] = architecture.rotary_original_positions
        rope |= dict(zip(TURN_KEYS[kind], map(float, architecture.rotary_turns), strict=True))
    if architecture.rotary_amplitude:
        rope["attention_factor"] = float(architecture.rotary_amplitude)
    return {"rope_scaling": rope}


def _read(config: ConfigJson, values: Values, base_key: str, share_key: str, usual_share: float) -> Values:
    """Nested settings win over those at the top, but for the original positions."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = _object(config, key)
    if ORIGINAL in config:
        rope = rope | {ORIGINAL: config[ORIGINAL]}
    base = typed(base_key, rope.get("rope_theta", config.get(base_key, 10000.0)), "position_base")
    share = rope.get("partial_rotary_factor", config.get(share_key, usual_share))
    share = typed(share_key, 1.0 if share is None else share, "rotary_share")
    return {"position_base": base, "rotary_share": share} | _read_scaling(key, rope, values["max_positions"])


def _read_whole_heads(config: ConfigJson, values: Values) -> Values:
    found = _read(config, values, "rope_theta", "partial_rotary_factor", 1.0)
    if (share := found["rotary_share"]) != 1:
        raise ValueError(f"{show('partial_rotary_factor', share)} is not supported, only 1.0")
    return found


def _write_whole_heads(architecture: Architecture) -> ConfigJson:
    return {"rope_theta": architecture.position_base} | _write_scaling(architecture)


def _write_part_of_heads(architecture: Architecture) -> ConfigJson:
    config = {"rotary_emb_base": architecture.position_base, "rotary_pct": architecture.rotary_share}
    return config | _write_scaling(architecture)


def _read_by_layer(config: ConfigJson, values: Values) -> Values:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    by_layer, bases, scalings = _object(config, "rope_parameters"), {}, []
    if by_layer.keys() - LAYER_BASES.keys():
        raise ValueError(f"{show('rope_parameters', by_layer)} may hold only {' and '.join(LAYER_BASES)}")
    for layer_type, (name, base_key, default) in LAYER_BASES.items():
        rope = (_object(by_layer, layer_type) or {"rope_type": "default"}) | _object(config, "rope_scaling")
        if (share := rope.get("partial_rotary_factor", config.get("partial_rotary_factor"))) not in (1, None):
            raise ValueError(f"{show('partial_rotary_factor', share)} is not supported, only 1.0")
        bases[name] = typed(base_key, rope.get("rope_theta", config.get(base_key, default)), "position_base")
        scalings.append(_read_scaling(key, rope, values["max_positions"]))
    if scalings[0] != scalings[1]:
        raise ValueError(f"{show(key, config[key])} is not supported: all layers must be scaled alike")
    return bases | scalings[0]


def _write_by_layer(architecture: Architecture) -> ConfigJson:
    local_base = architecture.window_position_base or architecture.position_base
    config = {"global_rope_theta": architecture.position_base, "local_rope_theta": local_base}
    return config | _write_scaling(architecture)


WHOLE_HEADS = Translation(("position_base", *SCALING), KEYS, _read_whole_heads, _write_whole_heads)
"""Llama's, and that of the families that follow it."""

PART_OF_HEADS = Translation(
    ("position_base", "rotary_share", *SCALING),
    (*KEYS, "rotary_emb_base", "rotary_pct"),
    partial(_read, base_key="rotary_emb_base", share_key="rotary_pct", usual_share=0.25),
    _write_part_of_heads,
)
"""GPT-NeoX's."""

BY_LAYER = Translation(
    (*BASES, *SCALING), (*KEYS, "global_rope_theta", "local_rope_theta"), _read_by_layer, _write_by_layer
)
"""ModernBERT's."""
