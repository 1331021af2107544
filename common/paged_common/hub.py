"""Files from Hugging Face.

A cached model is used as it is: start-up needs no network, and a restarted worker loads the same revision.
"""

import io
import logging
from pathlib import Path
from typing import Any

from huggingface_hub import errors, get_cached_repo_tree, snapshot_download
from huggingface_hub.utils import tqdm

from paged_inference_engine.api import SetupError

log = logging.getLogger("paged.files")


def download(repo: str, names: list[str]) -> Path:
    """The cache's folder for `repo`, holding those of `names` that the model has."""
    partial = None  # the folder, if it is known to lack some of them
    try:
        try:
            get_cached_repo_tree(repo)  # without this listing, a partial snapshot would pass for a whole one
            return Path(snapshot_download(repo, allow_patterns=names, local_files_only=True))
        except (errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError) as miss:
            log.info("Downloading the %s of %s", "weights" if "safetensors" in names[0] else "config", repo)
            partial = Path(miss.snapshot_path) if isinstance(miss, errors.IncompleteSnapshotError) else None
            revision = partial.name if partial else None
            return Path(snapshot_download(repo, allow_patterns=names, revision=revision, tqdm_class=_Progress))
    except errors.GatedRepoError as error:
        remedy = f"accept its terms at https://huggingface.co/{repo} and set HF_TOKEN"
        raise SetupError(f"{repo} is gated: {remedy}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        remedy = "check the spelling, or set HF_TOKEN if it is private"
        raise SetupError(f"{repo} is neither a folder nor a model on Hugging Face: {remedy}") from error
    except (errors.LocalEntryNotFoundError, errors.HTTPError, errors.XetDownloadError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        if partial:  # what is missing may be the template or the end tokens, so it is not used unasked
            remedy = f"check the network, or give the folder {partial} to use it as it is"
            raise SetupError(f"{repo} is only partly cached ({cause}): {remedy}") from error
        remedy = "check the name and the network, or give a folder"
        raise SetupError(f"{repo} is not cached and Hugging Face did not supply it ({cause}): {remedy}") from error


class _Progress(tqdm):
    """Log lines in place of the hub's three bars, which would garble a log that several processes share."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._reported = options.get("name") == "huggingface_hub.snapshot_download"  # the bar of bytes stored
        super().__init__(*args, **options | {"file": io.StringIO(), "disable": False, "mininterval": 2, "miniters": 1})

    def display(self, *args: Any, **options: Any) -> None:
        if self._reported and 0 < self.n < self.total and self.format_dict["elapsed"] > 1:
            log.info("Downloading: %.0f%% of %.0f MiB", 100 * self.n / self.total, self.total / 2**20)
