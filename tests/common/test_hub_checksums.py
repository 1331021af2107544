"""Weights from the hub are compared with its SHA-256, once. The hub's real client fetches them from a mock."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from huggingface_hub import constants

from paged_common.sources.hub_checksums import STAMPS
from paged_common.sources.model_files import INDEX, fetch_adapter, fetch_model
from paged_inference_engine import SetupError
from tests.common.stores import mock_hub

SHARDS = {"a.safetensors": "first shard", "b.safetensors": "second shard"}
MODEL = SHARDS | {"config.json": "{}", INDEX: json.dumps({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}})}


@pytest.fixture
def hub(tmp_path, monkeypatch, caplog):
    """Starts a hub for the client in this process, whose caches are empty. Outside `with`, the client is offline."""
    caplog.set_level(logging.INFO, "paged.files")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    @contextmanager
    def online(files=MODEL, **options):
        with mock_hub(files, **options) as url, monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", False)
            patch.setattr(constants, "ENDPOINT", url)
            patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
            yield

    return online


def fetch():
    return fetch_model("some/model", weights=True)


def shards_in(folder):
    return {name: (folder / name).read_text() for name in SHARDS}


def with_hole(text):
    return text.replace("second", "se\0\0nd")


def times_hashed(caplog):
    return sum(message.startswith("Checking") for message in caplog.messages)


@pytest.mark.parametrize("without_links", [False, True])
def test_a_hole_in_a_download_stops_every_start_until_a_whole_file_arrives(hub, monkeypatch, without_links):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", without_links)
    with hub(in_transit=with_hole), pytest.raises(SetupError, match=r"b.safetensors does not match its SHA.*even when"):
        fetch()
    with pytest.raises(SetupError, match=r"cannot be downloaded again.*hf download some/model b.safetensors --rev"):
        fetch()
    with hub():
        assert shards_in(fetch()) == SHARDS


def test_each_file_is_hashed_once_however_many_starts_there_are(hub, caplog):
    with hub(), ThreadPoolExecutor(3) as starts:
        fetch_model("some/model", weights=False)
        assert times_hashed(caplog) == 0
        for start in [starts.submit(fetch) for _ in range(3)]:
            start.result()
    assert shards_in(fetch()) == SHARDS
    assert times_hashed(caplog) == len(SHARDS)


def test_a_file_that_changes_after_its_check_is_checked_again_and_replaced(hub):
    with hub():
        shard = fetch() / "b.safetensors"
        shard.write_text(with_hole(shard.read_text()))
        assert shards_in(fetch()) == SHARDS


def test_a_cache_that_takes_no_stamp_is_still_hashed_only_once(hub, caplog):
    with hub():
        snapshot = fetch_model("some/model", weights=False)
        (snapshot.parent.parent / STAMPS).write_text("Root may write anywhere, so a file blocks the folder.")
        fetch()
    fetch()
    assert times_hashed(caplog) == len(SHARDS)


def test_an_adapter_is_checked_too(hub):
    adapter = {"adapter_config.json": "{}", "adapter_model.safetensors": "a second adapter"}
    with hub(adapter, in_transit=with_hole), pytest.raises(SetupError, match="does not match its SHA-256"):
        fetch_adapter("some/model", weights=True)
