"""The files of a model, in a folder or on the hub. Only JSON and safetensors are ever fetched."""

import json
from pathlib import Path
from typing import Any

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"


def find_file(source: str, name: str) -> Path | None:
    """A file of a folder or of a hub repository, or None if there is no such file."""
    if Path(source).is_dir():
        return Path(source, name) if Path(source, name).is_file() else None
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:  # a cached answer, "there is none" included, spares every rank a request
        path = try_to_load_from_cache(source, name) or hf_hub_download(source, name)
    except errors.RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        if isinstance(cause := error.__cause__, errors.HfHubHTTPError) and cause.response.status_code == 404:
            return None  # a mirror of the hub says no more than this
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"it is not a folder, and the hub did not serve its {name} ({reason})") from None
    return Path(path) if isinstance(path, str) else None


def read_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} must hold a JSON object")
    return content


def weight_files(source: str) -> list[Path]:
    """The one safetensors file, or all those that the index lists."""
    if single := find_file(source, WEIGHTS):
        return [single]
    if not (index := find_file(source, INDEX)):
        raise ValueError(
            f"there is no {WEIGHTS} or {INDEX}; megapos reads no pickle (.bin), so save the model again "
            "with transformers' save_pretrained"
        )
    paths = []
    for name in sorted(set(read_object(index).get("weight_map", {}).values())):
        if Path(name).name != name or not (path := find_file(source, name)):
            raise ValueError(f"{INDEX} lists {name}, which is not a file beside it; copy the model again")
        paths.append(path)
    return paths
