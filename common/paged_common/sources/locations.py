"""Fetches named files from a folder, from S3 or from Hugging Face, and gathers them into one local folder.

The hub's and S3's clients are slow to import, so each loads on demand.
"""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from paged_inference_engine.api import SetupError
from paged_inference_engine.files.shards import INDEX, WEIGHTS

Files = dict[str, Path]  # This maps each file's usual name to where it is.
Source = Callable[[list[str]], Files]  # A source fetches those of the named files that it has.


def open_source(name: str, *, main: str, target: str = "", revision: str | None = None) -> Source:
    """`main` is the file that `name` may point at directly. `target` is where files from S3 go, if not the cache."""
    if name.endswith((".bin", ".pt", ".pth", ".gguf")):
        raise SetupError(f"{name} is not a safetensors file: convert the weights to safetensors")
    if name.startswith("s3://"):
        path = Path(target).expanduser() if target else cache_folder("s3", name.rstrip("/"))
        return partial(_from_s3, name, path, main)
    path = Path(os.path.expanduser(name))  # noqa: PTH111  (Path's own raises for an unknown user)
    if path.exists():
        return partial(_from_disk, path, main)
    if target or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise SetupError(f"{name} does not exist: check the path")
    repo, _, pinned = name.partition("@")
    if pinned:
        raise SetupError(f"a model's name cannot hold its revision: give {repo} --revision {pinned}")
    return partial(_from_hub, name, revision)


def _locate(location: str, main: str, names: list[str]) -> dict[str, str]:
    """Says where each file would be. A path or URL that ends in a file names `main`, and the others lie beside it."""
    folder, _, last = location.rpartition("/")
    if not last.endswith(Path(main).suffix):
        return {name: f"{location.rstrip('/')}/{name}" for name in names}
    return {name: location if name == main else f"{folder}/{name}" for name in names if name != INDEX}


def _from_disk(path: Path, main: str, names: list[str]) -> Files:
    location = f"{path.absolute()}/" if path.is_dir() else str(path.absolute())
    files = _locate(location, main, names)
    return {name: Path(file) for name, file in files.items() if Path(file).is_file()}


def _from_s3(url: str, path: Path, main: str, names: list[str]) -> Files:
    from .s3 import download

    files = _locate(str(path.absolute()), main, names)
    urls = _locate(url, main, names)
    download({urls[name]: Path(files[name]) for name in urls if name in files})
    return _from_disk(path, main, names)


def _from_hub(repo: str, revision: str | None, names: list[str]) -> Files:
    from .hub import download

    return _from_disk(download(repo, revision, names), WEIGHTS, names)


def one_folder(files: Files, config: str) -> Path:
    """Returns the files' folder if they lie together under their usual names, or else a folder of links to them."""
    folder = files[config].parent
    together = all(path == folder / name for name, path in files.items())
    shadowed = (
        WEIGHTS in files and INDEX not in files and (folder / INDEX).exists()
    )  # The engine would read that index.
    if together and not shadowed:
        return folder
    folder = cache_folder("links", repr(sorted(files.items())))
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (folder / name).symlink_to(path)
    return folder


def cache_folder(kind: str, key: str) -> Path:
    """The folder is named by a hash, so that nothing in `key` can lead out of the cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "paged" / kind / hashlib.sha256(key.encode()).hexdigest()[:16]
