"""Fetches files from Hugging Face.

A cached model is used as it is: start-up needs no network, and a restarted worker loads the same revision.
"""

import io
import logging
import textwrap
from pathlib import Path
from typing import Any

from huggingface_hub import errors, get_cached_repo_tree, snapshot_download
from huggingface_hub.utils import parse_ratelimit_headers, tqdm

from paged_inference_engine.api import SetupError

from .hub_checksums import damaged_weights

log = logging.getLogger("paged.files")


def download(repo: str, revision: str | None, names: list[str]) -> Path:
    """Returns the cache's folder for `repo`, with those of `names` that the model has. Its weights are checked."""
    snapshot = _cached_or_downloaded(repo, revision, names)
    if damaged := damaged_weights(snapshot, names):
        log.warning("The cache's %s of %s does not match its SHA-256, and is downloaded again", damaged[0], repo)
        _download_again(repo, snapshot, damaged)
        if damaged := damaged_weights(snapshot, damaged):
            raise SetupError(f"{_mismatch(snapshot, damaged)}, even when downloaded again: check the network and disk")
    return snapshot


def _download_again(repo: str, snapshot: Path, names: list[str]) -> None:
    try:
        snapshot_download(repo, allow_patterns=names, revision=snapshot.name, force_download=True, tqdm_class=_Progress)
    except (OSError, ValueError, errors.HTTPError, errors.XetDownloadError) as error:
        cause = _first_line(error)
        remedy = f"replace it with `hf download {repo} {' '.join(names)} --revision {snapshot.name} --force-download`"
        problem = f"{_mismatch(snapshot, names)}, and cannot be downloaded again ({cause})"
        raise SetupError(f"{problem}: {remedy}") from error


def _mismatch(snapshot: Path, names: list[str]) -> str:
    return f"{snapshot / names[0]} does not match its SHA-256 on Hugging Face"


def _cached_or_downloaded(repo: str, revision: str | None, names: list[str]) -> Path:
    partial = None  # the cache's folder, if it is known to lack some of them
    try:
        try:
            get_cached_repo_tree(repo, revision=revision)  # Or a partial snapshot would pass for a whole one.
            return Path(snapshot_download(repo, allow_patterns=names, revision=revision, local_files_only=True))
        except (errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError) as miss:
            log.info("Downloading the %s of %s", "weights" if "safetensors" in names[0] else "config", repo)
            partial = Path(miss.snapshot_path) if isinstance(miss, errors.IncompleteSnapshotError) else None
            revision = partial.name if partial else revision
            return Path(snapshot_download(repo, allow_patterns=names, revision=revision, tqdm_class=_Progress))
    except errors.HFValidationError as error:
        raise SetupError(_not_found(repo)) from error
    except errors.RevisionNotFoundError as error:
        raise SetupError(f"{repo} has no revision {revision}: give one of its branches, tags or commits") from error
    except UnicodeEncodeError as error:
        if not error.object.startswith("Bearer "):
            raise
        remedy = "set HF_TOKEN to the token alone, with no quotes around it"
        raise SetupError(f"{repo} cannot be fetched with a token that is not ASCII: {remedy}") from None
    except (errors.LocalEntryNotFoundError, errors.HTTPError, errors.XetDownloadError) as error:
        raise SetupError(_explain(repo, error, partial)) from error


def _explain(repo: str, error: BaseException, partial: Path | None) -> str:
    """Words a failed download in one line, with the hub's own reason and a remedy.

    The client's messages cannot be passed on. They take five to seven lines, call an expired token "Repository Not
    Found", and end a 403 or a 429 by asking the user to check the internet connection.
    """
    refusal = _refusal_behind(error)
    if refusal is None:
        cause = _first_line(error)
        remedy = "check the network" if partial else "check the name and the network"
    else:
        cause = _reason(refusal)
        remedy = _remedy(refusal)
        if not _token_rejected(refusal):
            if isinstance(refusal, errors.GatedRepoError):
                return f"{repo} is gated ({cause}): accept its terms at https://huggingface.co/{repo} and {remedy}"
            if isinstance(refusal, errors.RepositoryNotFoundError):
                return _not_found(repo)
    if partial:  # What is missing may be the template or the end tokens, so the rest is not used unasked.
        return f"{repo} is only partly cached ({cause}): {remedy}, or give the folder {partial} to use it as it is"
    return f"{repo} is not cached and Hugging Face did not supply it ({cause}): {remedy}, or give a folder"


def _first_line(error: BaseException) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0]


def _not_found(repo: str) -> str:
    remedy = "check the spelling, or set HF_TOKEN if it is private"
    return f"{repo} is neither a folder nor a model on Hugging Face: {remedy}"


def _refusal_behind(error: BaseException | None) -> errors.HfHubHTTPError | None:
    """Returns the hub's answer, if it gave one. The client wraps most of them in an error about its cache."""
    while error is not None and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    return error


def _reason(refusal: errors.HfHubHTTPError) -> str:
    """Returns the status and the hub's own words as one short line, since a proxy may answer with a whole page."""
    words = refusal.server_message or refusal.response.reason_phrase
    printable = "".join(letter if letter.isprintable() else " " for letter in words)
    return textwrap.shorten(f"{refusal.response.status_code} {printable}", 300, placeholder=" ...")


def _remedy(refusal: errors.HfHubHTTPError) -> str:
    status = refusal.response.status_code
    if isinstance(refusal, errors.DisabledRepoError):
        return "choose another model"
    if isinstance(refusal, errors.EgressLimitError):
        return "raise the account's download allowance"
    if _token_rejected(refusal):
        return "set HF_TOKEN to a valid token from https://huggingface.co/settings/tokens"
    if status in (401, 403):
        return "set HF_TOKEN to a token that may read this model"
    if status == 429:
        limit = parse_ratelimit_headers(refusal.response.headers)
        wait = f"try again in {limit.reset_in_seconds} s" if limit and not limit.remaining else "try again later"
        return wait if _sent_token(refusal) else f"set HF_TOKEN for a higher rate limit, {wait}"
    return "try again later" if status >= 500 else "check the name"


def _sent_token(refusal: errors.HfHubHTTPError) -> bool:
    return "authorization" in refusal.response.request.headers


def _token_rejected(refusal: errors.HfHubHTTPError) -> bool:
    """Without a token, 401 is also how the hub says that there is no such model. With a good one, that is 404."""
    return refusal.response.status_code == 401 and _sent_token(refusal)


class _Progress(tqdm):
    """Writes log lines in place of the hub's three bars, which would garble a log that several processes share."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._reported = options.get("name") == "huggingface_hub.snapshot_download"  # the bar of bytes stored
        super().__init__(*args, **options | {"file": io.StringIO(), "disable": False, "mininterval": 2, "miniters": 1})

    def display(self, *args: Any, **options: Any) -> None:
        if self._reported and 0 < self.n < self.total and self.format_dict["elapsed"] > 1:
            log.info("Downloading: %.0f%% of %.0f MiB", 100 * self.n / self.total, self.total / 2**20)
