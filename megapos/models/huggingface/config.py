"""Reads a `config.json`: which family it belongs to, and the settings that all families share."""

import json

from megapos.layers.architecture import Architecture
from megapos.models.huggingface.families import FAMILIES
from megapos.models.huggingface.family import Config, Family

# Keys that transformers reads for every model. Each may be absent or empty.
REFUSED = {
    "quantization_config": "use the unquantized weights",
    "pruned_heads": "every layer must have all its heads",
    "per_layer_config": "all layers must be alike",
    "configuration_files": "put the settings in config.json itself",
    "transformers_weights": "remove the key, and call the weights model.safetensors",
}
# With a factor of 1, these kinds of scaling change no frequency within the model's positions.
SCALINGS = ["linear", "dynamic", "yarn", "llama3"]


def read_config(config: Config) -> tuple[Family, Architecture]:
    """Raises, naming the setting, unless megapos computes exactly the model that `config` describes."""
    if (model_type := config.get("model_type")) not in list(FAMILIES):
        raise ValueError(f"model_type={model_type!r} is not supported, only {', '.join(FAMILIES)}")
    for key, way_out in REFUSED.items():
        if config.get(key):
            raise ValueError(f"{key} is not supported; {way_out}")
    own_code = config.get("auto_map") or {}
    if not isinstance(own_code, dict) or any(name.startswith("AutoModel") for name in own_code):
        raise ValueError("auto_map names the model's own code, which megapos never runs")
    family = FAMILIES[model_type]
    if family.implied["position"] == "rotary":
        config = config | _rotary_settings(config)
    return family, family.read_config(config)


def _rotary_settings(config: Config) -> Config:
    """The keys that transformers 5 nests, which win over those at the top, where transformers 4 has them."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(key) or {}
    if not isinstance(rope, dict) or not _is_unscaled(rope):
        raise ValueError(f"{key}={json.dumps(rope)} is not supported, only rotary positions without scaling")
    return {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}


def _is_unscaled(rope: Config) -> bool:
    if any(isinstance(value, dict) for value in rope.values()):  # settings for each kind of layer
        return False
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind in SCALINGS:
        return rope.get("factor") == 1 and rope.get("attention_factor") in (None, 1)
    return kind == "default"
