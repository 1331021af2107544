"""Says which files hold a checkpoint's weights."""

from pathlib import Path

from ..api import SetupError
from .json_files import read_json
from .safetensors_header import StoredTensor, stored_tensors

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
COMPARED_BYTES = 2**22  # at a time


def shard_names(index: Path | None) -> list[str]:
    """Returns the files that the index names, or the one file of a model without an index."""
    if index is None:
        return [WEIGHTS]
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise SetupError(f"{index} is not valid, as it has no weight_map: save the model again")
    names = sorted({str(name) for name in weight_map.values()})
    if not all(Path(name).name == name and name.endswith(".safetensors") for name in names):
        raise SetupError(f"{index} may name only .safetensors files that lie beside it: save the model again")
    return names


def shard_paths(folder: Path) -> list[Path]:
    """Returns the files to load. A folder with both a single file and shards must have the same weights in each."""
    single_file = folder / WEIGHTS
    if not (folder / INDEX).exists():
        return [single_file]
    shards = [folder / name for name in shard_names(folder / INDEX)]
    if single_file.exists() and single_file not in shards and not _hold_same_tensors(single_file, shards):
        raise two_sets_of_weights(str(folder))
    return shards


def two_sets_of_weights(model: str) -> SetupError:
    """Saving over a model can leave its earlier files behind, and nothing reliable says which those are."""
    problem = f"{model} has both {WEIGHTS} and a {INDEX} that names other weights"
    return SetupError(f"{problem}: remove the one that is left over from an earlier save")


def _hold_same_tensors(single_file: Path, shards: list[Path]) -> bool:
    if not all(shard.exists() for shard in shards):
        return False
    whole = {tensor.key: tensor for tensor in stored_tensors(single_file)}
    sharded = {tensor.key: tensor for shard in shards for tensor in stored_tensors(shard)}
    return whole.keys() == sharded.keys() and all(_are_equal(whole[key], sharded[key]) for key in whole)


def _are_equal(one: StoredTensor, other: StoredTensor) -> bool:
    if one.dtype != other.dtype or one.shape != other.shape:
        return False
    with one.path.open("rb") as one_file, other.path.open("rb") as other_file:
        one_file.seek(one.start)
        other_file.seek(other.start)
        for done in range(0, one.size, COMPARED_BYTES):
            count = min(COMPARED_BYTES, one.size - done)
            if one_file.read(count) != other_file.read(count):
                return False
    return True
