"""Which files hold a checkpoint's weights."""

from pathlib import Path

from ..api import SetupError
from .json_files import read_json

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def shard_names(index: Path | None) -> list[str]:
    """The files that the index names, or the one file of a model without an index."""
    if index is None:
        return [WEIGHTS]
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise SetupError(f"{index} is not valid, as it has no weight_map: save the model again")
    names = sorted(set(map(str, places.values())))
    if not all(Path(name).name == name and name.endswith(".safetensors") for name in names):
        raise SetupError(f"{index} may name only .safetensors files that lie beside it: save the model again")
    return names


def shard_paths(folder: Path) -> list[Path]:
    return [folder / name for name in shard_names(folder / INDEX if (folder / INDEX).exists() else None)]
