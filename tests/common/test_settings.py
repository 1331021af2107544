import json
import logging
import os
import re
from pathlib import Path

import pytest

from paged_common.settings import ALL_SETTINGS, FrontendSettings, ServeSettings, WorkerSettings
from paged_common.settings.logs import setup_logging
from paged_common.settings.variables import check_names
from paged_inference_engine.api import EngineConfig, SetupError

PAGE = Path(__file__).parents[2] / "docs" / "configuration.md"


@pytest.fixture(autouse=True)
def dotenv(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("PAGED_", "VLLM_"))]:
        monkeypatch.delenv(name)
    return tmp_path / ".env"


def test_a_flag_beats_a_variable_which_beats_a_line(dotenv, monkeypatch):
    dotenv.write_text("PAGED_PORT=1\nPAGED_HOST=line\nPAGED_DTYPE=float16\nPAGED_ENABLE_PREFIX_CACHING=false\n")
    monkeypatch.setenv("PAGED_PORT", "2")
    monkeypatch.setenv("PAGED_HOST", "variable")
    monkeypatch.setenv("PAGED_NUM_BLOCKS", "")  # as Compose passes a variable that is not set
    settings = ServeSettings(port=3)
    assert (settings.port, settings.host) == (3, "variable")
    assert settings.engine_config == EngineConfig(dtype="float16", enable_prefix_caching=False)


def test_a_dotenv_from_windows(dotenv):
    text = "PAGED_PORT=9000\r\nOTHER_PROGRAM=1\r\nPAGED_API_KEY=clé\r\nPAGED_DEVICE=cpu\r\n"
    dotenv.write_bytes(text.encode("utf-8-sig"))
    check_names(ALL_SETTINGS)
    assert (FrontendSettings().port, FrontendSettings().api_key) == (9000, ["clé"])
    dotenv.write_bytes(text.encode("utf-16"))
    with pytest.raises(SetupError, match="save it again as UTF-8"):
        FrontendSettings()


def test_a_virtual_environment_named_dotenv_is_no_obstacle(dotenv):
    dotenv.mkdir()
    check_names(ALL_SETTINGS)
    assert ServeSettings().port == 8000


def test_a_near_miss_is_an_error_and_another_programs_variable_is_not(dotenv, monkeypatch, caplog):
    monkeypatch.setenv("PAGED_OUTPUT_PAGER", "less")
    check_names(ALL_SETTINGS)
    assert "PAGED_OUTPUT_PAGER is not a setting" in caplog.text
    for typo, meant in ("PAGED_APIKEY", "PAGED_API_KEY"), ("PAGED_PROT", "PAGED_PORT"), ("PAGED_DP", "PAGED_DATA_PAR"):
        dotenv.write_text(f"{typo}=1")
        with pytest.raises(SetupError, match=f"{typo} is not a setting: did you mean {meant}"):
            check_names(ALL_SETTINGS)


def test_the_variables_of_a_kubernetes_service_are_passed_over(dotenv, monkeypatch, caplog):
    url, links = "tcp://192.0.2.1:80", {"SERVICE_HOST": "192.0.2.1", "SERVICE_PORT": "80", "SERVICE_PORT_HTTP": "80"}
    links |= {"PORT": url, "PORT_80_TCP": url, "PORT_80_TCP_PROTO": "tcp", "PORT_80_TCP_ADDR": "192.0.2.1"}
    for service in "PAGED", "PAGED_API", "PAGED_WORKER":
        for name, value in links.items():
            monkeypatch.setenv(f"{service}_{name}", value)
    check_names(ALL_SETTINGS)
    assert ServeSettings().port == 8000 and not caplog.text
    dotenv.write_text("PAGED_PORT=9000")
    assert ServeSettings().port == 9000


def test_keys_are_one_text_or_a_json_list_and_vllms_variable_comes_last(dotenv, monkeypatch):
    dotenv.write_text("VLLM_API_KEY=line")
    assert FrontendSettings().api_keys == ["line"]
    for name, text, keys in [
        ("VLLM_API_KEY", "", ["line"]),
        ("VLLM_API_KEY", "123", ["123"]),
        ("PAGED_API_KEY", "a,b [c]", ["a,b [c]"]),
        ("PAGED_API_KEY", '["a", "b"]', ["a", "b"]),
    ]:
        monkeypatch.setenv(name, text)
        assert FrontendSettings().api_keys == keys


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        (ServeSettings, {"resume_timeout": "nan"}),
        (ServeSettings, {"block_size": 17}),
        (ServeSettings, {"api_key": ""}),
        (ServeSettings, {"api_key": "[]"}),
        (ServeSettings, {"api_key": " "}),
        (ServeSettings, {"api_key": '["old", "new"'}),
        (ServeSettings, {"allowed_hosts": "http://llm.example.com"}),
        (ServeSettings, {"allowed_hosts": "llm.example.com:8000"}),
        (ServeSettings, {"hf_overrides": "{"}),
        (ServeSettings, {"allowed_origins": "localhost:3000"}),
        (ServeSettings, {"allowed_origins": "http://localhost/chat"}),
        (WorkerSettings, {"bind": "tcp://127.0.0.1:99999"}),
        (WorkerSettings, {"bind": "ipc://" + "x" * 200}),
        (FrontendSettings, {"workers": "tcp://127.0.0.1:1,http://127.0.0.1:2"}),
        (FrontendSettings, {"workers": ""}),
    ],
)
def test_a_bad_value_names_its_flag(kind, flags):
    with pytest.raises(SetupError, match=f"^--{next(iter(flags)).replace('_', '-')} .* cannot be "):
        kind(**flags)


def test_origins_as_people_write_them():
    for text in "http://localhost:3000/, http://[::1]", '["HTTP://Localhost:3000", "http://[::1]"]':
        assert ServeSettings(allowed_origins=text).cors_origins == ["http://localhost:3000", "http://[::1]"]
    assert ServeSettings(allowed_origins="[]").cors_origins == []


def test_hosts_as_people_write_them():
    for text in "LLM.example.com., *.lan [::1]", '["llm.example.com", "*.lan", "::1"]':
        assert ServeSettings(allowed_hosts=text).allowed_hosts == ["llm.example.com", "*.lan", "::1"]
    assert ServeSettings(allowed_hosts="[::1]").allowed_hosts == ["::1"]


@pytest.mark.parametrize("name", ["PAGED_API_KEY", "VLLM_API_KEY", "PAGED_LINK_SECRET"])
def test_a_secret_that_is_set_but_empty_stops_start_up(dotenv, monkeypatch, name):
    for line in "%s=", "%s", '%s=""', "%s=${PAGED_NO_SUCH_THING}":
        dotenv.write_text(line % name)
        with pytest.raises(SetupError, match=f"^{name} is set but empty"):
            FrontendSettings()
    dotenv.unlink()
    monkeypatch.setenv(name, "")
    with pytest.raises(SetupError, match=f"^{name} is set but empty"):
        FrontendSettings()
    assert FrontendSettings(api_key="a", link_secret="b").api_keys == ["a"]


def test_a_worker_has_no_use_for_an_api_key(monkeypatch):
    monkeypatch.setenv("PAGED_API_KEY", "")
    assert WorkerSettings().shutdown_timeout == 25


@pytest.mark.parametrize("line", ['PAGED_API_KEY="sesame', "PAGED_API_KEY: sesame", "export PAGED_API_KEY='sesame'x"])
def test_a_line_of_ours_that_cannot_be_read_stops_start_up(dotenv, line):
    dotenv.write_text("ANOTHER: program's\n")
    assert FrontendSettings().api_keys == []
    dotenv.write_text(f"OTHER=1\n\n{line}\n")
    with pytest.raises(SetupError, match="has a bad line for PAGED_API_KEY") as refusal:
        FrontendSettings()
    assert "sesame" not in str(refusal.value)


def test_a_child_gets_the_same_lists_from_its_parents_settings():
    parent = ServeSettings(api_key='["[\\"a\\"]"]', lora_modules="a=b", allowed_origins="*", allowed_hosts="a,b")
    given = parent.model_dump(exclude_unset=True)
    assert given["api_key"] == ['["a"]']
    assert FrontendSettings(**json.loads(json.dumps(given))).model_dump(exclude_unset=True) == given


def test_only_local_endpoints_work_without_a_secret():
    """Settings open no socket, so nothing here is contacted."""
    for local in "tcp://127.0.0.9:1", "localhost:1", "tcp://[::1]:1", "ipc:///tmp/socket":
        assert str(FrontendSettings(workers=local).endpoints[0]) == WorkerSettings(bind=local).bind
    for remote in "tcp://*:1", "tcp://0.0.0.0:1", "tcp://[::]:1", "tcp://192.0.2.1:1", "localhost.invalid:1":
        for kind, flags in (
            (WorkerSettings, {"bind": remote}),
            (FrontendSettings, {"workers": f"localhost:1, {remote}"}),
        ):
            with pytest.raises(SetupError, match="--link-secret"):
                kind(**flags)
            assert "sesame" not in repr(kind(**flags, link_secret="sesame"))


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_log_record_is_one_line_whatever_it_holds(log_format, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    setup_logging(log_format)
    logging.getLogger("paged.test").info("a %s", "forged\nline\x1b[2J", extra={"request_id": "r1"})
    (line,) = capsys.readouterr().err.splitlines()
    assert line.isprintable()
    assert json.loads(line)["request_id"] == "r1" if log_format == "json" else line.endswith(" request_id=r1")


def test_the_page_lists_every_setting_with_its_default():
    fields = ServeSettings.model_fields | FrontendSettings.model_fields | WorkerSettings.model_fields
    rows = dict(re.findall(r"^\| `--([a-z-]+)`[^|]*\| ([^|]+) \|", PAGE.read_text(encoding="utf-8"), re.MULTILINE))
    assert rows.keys() == {name.replace("_", "-") for name in fields}
    for name, field in fields.items():
        written = rows[name.replace("_", "-")]
        if field.default in (None, []):
            assert "`" not in written, name
        else:
            assert written == f"`{str(field.default).lower()}`", name


@pytest.mark.parametrize(("limit", "leaves_out"), [('{"image": 0}', True), ('{"image": 1, "video": 0}', False)])
def test_a_limit_of_no_images_leaves_the_tower_out(limit, leaves_out):
    assert WorkerSettings(limit_mm_per_prompt=limit).engine_config.language_model_only == leaves_out
