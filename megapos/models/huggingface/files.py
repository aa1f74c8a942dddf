"""The weight files of a model, in a folder or on the hub. No pickle and no code is ever fetched."""

from pathlib import Path

from megapos.hub import Repository

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def weight_files(repository: Repository) -> list[Path]:
    """The one safetensors file, or all those that the index lists."""
    if "adapter_config.json" in repository.files():
        raise ValueError(
            "adapter_config.json describes an adapter that transformers would add to these weights; merge it "
            "with peft's merge_and_unload, or move it away"
        )
    if single := repository.find(WEIGHTS):
        return [single]
    if (index := repository.read_object(INDEX)) is None:
        raise ValueError(
            f"there is no {WEIGHTS} or {INDEX}; megapos reads no pickle (.bin), so save the model again "
            "with transformers' save_pretrained"
        )
    if not isinstance(weight_map := index.get("weight_map"), dict):
        raise ValueError(f"{INDEX} has no weight_map; copy the model again")
    paths = []
    for name in sorted(set(map(str, weight_map.values()))):
        if Path(name).name != name or not (path := repository.find(name)):
            raise ValueError(f"{INDEX} lists {name}, which is not a file beside it; copy the model again")
        paths.append(path)
    return paths
