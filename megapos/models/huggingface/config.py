"""Reads a `config.json`: which family it belongs to, and the settings that all families share."""

from megapos.layers.architecture import Architecture
from megapos.models.huggingface.families import FAMILIES
from megapos.models.huggingface.family import ConfigJson, Family

# Keys that transformers reads for every model. Each may be absent or empty.
REFUSED = {
    "quantization_config": "use the unquantized weights",
    "pruned_heads": "every layer must have all its heads",
    "per_layer_config": "all layers must be alike",
    "configuration_files": "put the settings in config.json itself",
    "transformers_weights": "remove the key, and call the weights model.safetensors",
}


def read_config(config: ConfigJson) -> tuple[Family, Architecture]:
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
    return family, family.read_config(config)
