"""Naming, fetching and telling apart adapters, and the files of a model that embeds."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from paged_common.settings import ServeSettings
from paged_common.sources.adapters import Adapter, check_bases
from paged_common.sources.identity import Fingerprinter
from paged_common.sources.model_files import Variant, fetch_adapter, fetch_model
from paged_inference_engine import SetupError
from tests.common.stores import mock_hub, mock_s3
from tests.infos import pretended_info
from tests.retrievers import fake_model
from tests.servers import byte_model

ADAPTER = {"adapter_config.json": "{}", "adapter_model.safetensors": "weights"}
STEPS = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Dense", "2_Dense"), ("Normalize", "3_Normalize")]
EMBEDDER = {
    "modules.json": json.dumps([{"type": f"sentence_transformers.{kind}", "path": path} for kind, path in STEPS]),
    **dict.fromkeys(("config.json", "tokenizer.json", "sentence_bert_config.json"), "{}"),
    **dict.fromkeys(("config_sentence_transformers.json", "1_Pooling/config.json", "2_Dense/config.json"), "{}"),
    **dict.fromkeys(("model.safetensors", "2_Dense/model.safetensors"), "weights"),
}
FETCH = """
import sys
from paged_common.sources.model_files import fetch_adapter, fetch_model
for fetch in fetch_adapter, fetch_model:
    print(fetch(sys.argv[1], weights=True))
"""


@pytest.mark.parametrize("store", ["hub", "s3"])
def test_all_that_is_read_is_fetched_and_no_more(tmp_path, store):
    files = ADAPTER | EMBEDDER | {"optimizer.pt": "unread", "onnx/model.onnx": "unread"}
    env = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "HF_"))}
    env |= {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_EC2_METADATA_DISABLED": "true"}
    env |= {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    with mock_hub(files) if store == "hub" else mock_s3({f"some/{name}": files[name] for name in files}) as url:
        env |= {"AWS_ENDPOINT_URL": url, "HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
        name = "some/model" if store == "hub" else "s3://models/some"
        [folder] = set(subprocess.check_output([sys.executable, "-c", FETCH, name], env=env, text=True).splitlines())
    found = [path for path in tmp_path.joinpath(folder).rglob("[!.]*") if path.is_file()]
    assert {str(path.relative_to(folder)): path.read_text() for path in found} == ADAPTER | EMBEDDER


def test_a_missing_file_is_named(tmp_path):
    model = fake_model(tmp_path, "Pooling", "Dense")
    assert fetch_model(str(model), weights=False) == model
    with pytest.raises(SetupError, match=r"found no 2_Dense/model\.safetensors"):
        fetch_model(str(model), weights=True)
    with pytest.raises(SetupError, match=r"found no adapter_config\.json .* PEFT"):
        fetch_adapter(str(model), weights=False)


def test_an_embedders_tokenizer_makes_no_other_model_embed(tmp_path):
    variant = Variant(tokenizer=str(fake_model(tmp_path / "embedder", "Pooling")))
    files = fetch_model(str(byte_model(tmp_path / "model")), weights=False, variant=variant).iterdir()
    assert "modules.json" not in [file.name for file in files]


def test_identities_follow_dense_steps_and_adapters(tmp_path):
    model, found = fake_model(tmp_path, "Pooling", "Dense"), []
    (model / "2_Dense/config.json").write_text('{"in_features": 4, "out_features": 4}')
    for value, alpha in (1, 8), (2, 8), (2, 16):
        for name in "2_Dense/model.safetensors", "adapter_model.safetensors":
            save_file({"weight": np.full(16, value, "f4")}, model / name)
        (model / "adapter_config.json").write_text(json.dumps({"lora_alpha": alpha}))
        with Fingerprinter(model, {"lora": model}) as fingerprinter:
            found.append((fingerprinter.model(pretended_info()), fingerprinter.adapters()["lora"]))
    assert [len(set(identities)) for identities in zip(*found, strict=True)] == [2, 3]


@pytest.mark.parametrize(
    ("made_for", "model", "meant", "outcome"),
    [
        ("org/Model-8B", "mirror/model-8b", "", "passes"),
        ("org/Model-8B", "s3://bucket/Model-8B/", "", "passes"),
        ("mirror/Model-8B-bnb-4bit", "org/Model-8B", "", "warns"),
        ("org/Model-8B", "/models/latest", "", "warns"),
        ("org/Other-8B", "org/Model-8B", "", "refused"),
        ("org/Other-8B", "org/Model-8B", "org/Model-8B", "passes"),
    ],
)
def test_an_adapter_for_another_model(tmp_path, caplog, made_for, model, meant, outcome):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": made_for}))
    try:
        check_bases([Adapter("sql", "anywhere", meant)], {"sql": tmp_path}, model)
        found, said = "warns" if caplog.text else "passes", caplog.text
    except SetupError as error:
        found, said = "refused", str(error)
    assert found == outcome and (not said or f"adapter sql was made for '{made_for}'" in said)


def test_the_settings_name_them():
    modules = '["a=x=y", {"name": "b", "path": "z", "base_model_name": "m"}]'
    assert ServeSettings(lora_modules=modules).adapters == [Adapter("a", "x=y"), Adapter("b", "z", "m")]
    assert ServeSettings(lora_modules=modules, enable_lora=False).adapters == []
    with pytest.raises(SetupError, match="both named a"):
        assert ServeSettings(model="a", lora_modules=modules).model_names
