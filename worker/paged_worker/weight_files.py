"""Finds the files of another version of a model's weights, and notices if they change afterwards."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from paged_common.sources import identity
from paged_common.sources.model_files import Variant, fetch_model
from paged_inference_engine.api import SetupError

Mark = tuple[int, int, int] | None  # This is a file's inode, size and time of last change. A missing file has none.


@dataclass(frozen=True, slots=True)
class WeightFiles:
    folder: Path
    marks: dict[Path, Mark]

    @classmethod
    def at(cls, folder: Path) -> Self:
        return cls(folder, {file: _mark_of(file) for file in identity.weight_files(folder)})

    @classmethod
    def fetch(cls, source: str, served: Variant) -> Self:
        """Takes a folder, a Hugging Face id or an S3 prefix. The served model's revision is not this one's."""
        return cls.at(fetch_model(source, weights=True, variant=Variant(config_overrides=served.config_overrides)))

    @property
    def have_changed(self) -> bool:
        return any(_mark_of(file) != mark for file, mark in self.marks.items())

    def check_unchanged(self) -> None:
        if self.have_changed:
            raise changed_files(self.folder)


def changed_files(source: str | Path) -> SetupError:
    remedy = "once they are saved whole, update the weights from disk again"
    return SetupError(f"the weights in {source} have been changed or deleted: {remedy}")


def _mark_of(file: Path) -> Mark:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
