"""Files from Hugging Face.

A cached model is used as it is: start-up needs no network, and a restarted worker loads the same revision.
"""

import io
import logging
from pathlib import Path
from typing import Any

from huggingface_hub import errors, get_cached_repo_tree, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import tqdm

from paged_inference_engine.api import SetupError

log = logging.getLogger("paged.files")


def download(repo: str, names: list[str]) -> Path:
    """The cache's folder for `repo`, holding those of `names` that the model has."""
    try:
        try:
            get_cached_repo_tree(repo)  # without this listing, a partial snapshot would pass for a whole one
            return Path(snapshot_download(repo, allow_patterns=names, local_files_only=True))
        except (errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError) as miss:
            log.info("Downloading the %s of %s", "weights" if "safetensors" in names[0] else "config", repo)
            revision = Path(miss.snapshot_path).name if isinstance(miss, errors.IncompleteSnapshotError) else None
            return Path(snapshot_download(repo, allow_patterns=names, revision=revision, tqdm_class=_Progress))
    except errors.GatedRepoError as error:
        remedy = f"accept its terms at https://huggingface.co/{repo} and set HF_TOKEN"
        raise SetupError(f"{repo} is gated: {remedy}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        remedy = "check the spelling, or set HF_TOKEN if it is private"
        raise SetupError(f"{repo} is neither a folder nor a model on Hugging Face: {remedy}") from error
    except (errors.LocalEntryNotFoundError, errors.HTTPError, errors.XetDownloadError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        if folder := _left_by_another_tool(repo, names):
            log.warning("Hugging Face did not answer (%s), so the cached files of %s have to do", cause, repo)
            return folder
        remedy = "check the name and the network, or give a folder"
        raise SetupError(f"{repo} is not cached and Hugging Face did not supply it ({cause}): {remedy}") from error


def _left_by_another_tool(repo: str, names: list[str]) -> Path | None:
    """The cache's folder, if it has those of `names` that no model can do without. It may lack others."""
    needed = [name for name in names if name.endswith(".safetensors") or name == "tokenizer.json"]
    config = try_to_load_from_cache(repo, "config.json")
    folder = Path(config).parent if isinstance(config, str) else None
    return folder if folder and all((folder / name).exists() for name in needed) else None


class _Progress(tqdm):
    """Log lines in place of the hub's three bars, which would garble a log that several processes share."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._reported = options.get("name") == "huggingface_hub.snapshot_download"  # the bar of bytes stored
        super().__init__(*args, **options | {"file": io.StringIO(), "disable": False, "mininterval": 2, "miniters": 1})

    def display(self, *args: Any, **options: Any) -> None:
        if self._reported and 0 < self.n < self.total and self.format_dict["elapsed"] > 1:
            log.info("Downloading: %.0f%% of %.0f MiB", 100 * self.n / self.total, self.total / 2**20)
