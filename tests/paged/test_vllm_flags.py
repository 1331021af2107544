"""The table of vLLM's flags, and how a line is read by it. Servers start from lines in test_vllm_lines.py."""

import os
import re
import shlex
from pathlib import Path

import pytest

from paged.commands import parse_settings, read_line
from paged.from_vllm.line import ROWS
from paged.from_vllm.table import HONOURED, TABLE, Accepted, Refused, spellings
from paged.from_vllm.variables import LIMITS, REFUSED, check_vllm_variables
from paged_common.settings import ALL_SETTINGS, ServeSettings, flag_of
from paged_frontend.http import body
from paged_frontend.jobs import maker as jobs
from paged_frontend.routes.openai import completions
from paged_frontend.routes.shared import fields
from paged_inference_engine.api import MAX_LISTED_TOKENS, SetupError
from tests.servers import OURS

PAGE = (Path(__file__).parents[2] / "docs/from-vllm.md").read_text(encoding="utf-8")
LISTING = Path(__file__).with_name("vllm_flags.txt").read_text().partition("\n")[2]
VALUED, SWITCHES = map(spellings, LISTING.split("\n\n"))


@pytest.fixture(autouse=True)
def no_variables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(OURS)]:
        monkeypatch.delenv(name)


def translated(text, command="serve"):
    return read_line(command, shlex.split(text))


def given(text):
    """The settings that `paged serve` takes from it."""
    return parse_settings("serve", shlex.split(text)).model_dump(exclude_unset=True)


def test_every_flag_of_vllm_is_in_the_table_once_with_its_spellings():
    for theirs, kind in (VALUED, "flags"), (SWITCHES, "switches"):
        ours = {names[0]: names for row in TABLE for names in spellings(getattr(row, kind))}
        assert [names for names in theirs if not set(names) <= set(ours.get(names[0], ()))] == []
    every = [name for row in TABLE for names in spellings(f"{row.flags} {row.switches}") for name in names]
    assert len(every) == len(set(every)) and len(VALUED + SWITCHES) > 300


def test_a_worker_leaves_the_limit_on_logprobs_to_its_frontend():
    line = translated("m --max-logprobs 20", "worker")
    assert line.settings == {"model": "m"}
    assert line.notices == ["Ignoring --max-logprobs: the frontend sets that limit"]


def test_a_worker_takes_only_the_default_logprobs_mode():
    assert translated("m --logprobs-mode raw_logprobs", "worker").settings == {"model": "m"}
    with pytest.raises(SetupError, match="does not take --logprobs-mode"):
        translated("m --logprobs-mode processed_logprobs", "worker")


def test_every_flag_that_is_not_honoured_is_named_with_its_reason():
    def line(kind):
        flags = [flag for flag, row in ROWS.items() if isinstance(row, kind)]
        return flags, " ".join(
            flag if flag in re.split(r"[\s,]+", ROWS[flag].switches) else f"{flag} 7" for flag in flags
        )

    flags, text = line(Accepted)
    read = translated(f"org/model {text}")
    assert read.settings == {"model": "org/model"}
    for flag in flags:
        assert any(re.fullmatch(f"Ignoring .*{flag}(,.*)?: {re.escape(ROWS[flag].notice)}", n) for n in read.notices)
    flags, text = line(Refused)
    with pytest.raises(SetupError) as refusal:
        translated(f"org/model {text}")
    for flag in flags:
        assert re.search(f"{flag}(, [-a-z0-9]+)* cannot be used: {re.escape(ROWS[flag].reason)}", str(refusal.value))


def test_honoured_flags_are_settings_and_no_setting_is_taken_for_a_prefix():
    only_checked = ["--structured-outputs-config"]
    for row in [row for row in HONOURED if not row.variable]:
        for flag, *_ in spellings(f"{row.flags} {row.switches}"):
            assert (row.setting or flag[2:].replace("-", "_")) in ALL_SETTINGS or flag in only_checked
    for name in ServeSettings.model_fields:
        if flag_of(name) not in ROWS:
            assert list(translated(f"{flag_of(name)}=1").settings) == [name]


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("-tp 2 -dp=3 -asc 4", {"tensor_parallel_size": 2, "data_parallel_size": 3, "api_server_count": 4}),
        ("-tp 2 -ep", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("--no-enable-expert-parallel", {"enable_expert_parallel": False}),
        ("--tensor_parallel_size=2 --num_blocks 9", {"tensor_parallel_size": 2, "num_blocks": 9}),
        ("--tensor-parallel 2 --port 1 --port 2", {"tensor_parallel_size": 2, "port": 2}),
        ("-q awq_marlin", {}),
        ("--dtype half -q fp8", {"dtype": "float16", "quantization": "fp8"}),
        ("--max-model-len 32k --max-num-batched-tokens 2K", {"max_model_len": 32000, "max_num_batched_tokens": 2048}),
        ("--max-model-len 25.6k --seed -1", {"max_model_len": 25600, "seed": -1}),
        ("--max-model-len -1 --quantization None", {"max_model_len": None, "quantization": None}),
        ("--max-num-seqs 10240 --block-size 1", {"max_num_seqs": 1024, "block_size": None}),
        ("--kv-cache-dtype fp8_e4m3 --load-format runai_streamer", {"kv_cache_dtype": "int8", "load_format": "auto"}),
        ("--enable-prefix-caching --no-enable_prefix_caching", {"enable_prefix_caching": False}),
        ("--enable-prefix-caching=false", {"enable_prefix_caching": False}),
        ("-sc.method ngram -sc.num_speculative_tokens=3", {"speculative_tokens": 3}),
        ("""--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'""", {"speculative_tokens": 3}),
        ("-sc.method qwen3_next_mtp", {}),
        (
            "-sc.method eagle3 -sc.model org/head -sc.num_speculative_tokens 2",
            {"draft": "org/head", "speculative_tokens": 2},
        ),
        ("-sc.model org/head", {"draft": "org/head"}),
        ("-sc.method medusa -sc.model org/head -sc.num_speculative_tokens 2", {}),
        ("--spec-model org/head --spec-tokens 7", {"draft": "org/head", "speculative_tokens": 7}),
        ("--hf_overrides.a_b.c=1k --hf-overrides.a_b.d+ x,y", {"hf_overrides": {"a_b": {"c": 1000, "d": ["x", "y"]}}}),
        ("-O3 -cc.mode=3 -O 2 -pp 1 --task generate --no-enable-scale-out --allowed-methods '[\"*\"]'", {}),
        ("--runner pooling --task embedding", {"runner": "pooling", "convert": "embed"}),
        ("--override-pooler-config.pooling_type MEAN", {"pooler_config": {"pooling_type": "MEAN"}}),
        ("m --lora-modules a=b c=d --max-loras 2", {"model": "m", "lora_modules": ["a=b", "c=d"], "max_loras": 2}),
        ("--max-logprobs 5 --return-tokens-as-token-ids", {"max_logprobs": 5, "return_tokens_as_token_ids": True}),
        ("--logprobs-mode processed_logits", {"logprobs_mode": "processed_logits"}),
        ("--max-logprobs -1", {"max_logprobs": 1024}),
        ("--chat-template '{{ a.b_c }}' --root-path=/a_b.c", {"chat_template": "{{ a.b_c }}", "root_path": "/a_b.c"}),
        ("--trust-remote-code my_model.v2", {"model": "my_model.v2"}),
        ("m --api-key a b", {"model": "m", "api_key": ["a", "b"]}),
        ("--served-model-name a b --model m", {"model": "m", "served_model_name": ["a", "b"]}),
        ("--api-key a,b m", {"model": "m", "api_key": ["a,b"]}),
        ("--served-model-name '' --lora-modules ''", {"served_model_name": [], "lora_modules": []}),
        ("--api-key a m --api-key b", {"model": "m", "api_key": ["b"]}),
        ("""--api-key '["a", "b"]' --served-model-name none""", {"api_key": ["a", "b"], "served_model_name": ["none"]}),
        (
            """m --lora-modules '{"name": "a", "path": "b"}'""",
            {"model": "m", "lora_modules": ['{"name": "a", "path": "b"}']},
        ),
        ("--kv-cache-memory-bytes 2G --no-warmup", {"kv_cache_memory_bytes": 2**31, "warmup": False}),
        ("--allowed-hosts a,b --allowed-origins '[\"*\"]'", {"allowed_hosts": ["a", "b"], "allowed_origins": ["*"]}),
    ],
)
def test_spellings(text, settings):
    assert given(text) == settings


def test_auto_beats_a_variable(monkeypatch):
    monkeypatch.setenv("PAGED_MAX_MODEL_LEN", "99")
    assert (given("m")["max_model_len"], given("m --max-model-len auto")["max_model_len"]) == (99, None)


def test_a_value_that_is_replaced_gets_a_notice():
    assert translated("--kv-cache-dtype fp8 --no-async-scheduling --dtype half").notices == [
        "--kv-cache-dtype fp8: the 8-bit cache here is int8, which is used",
        f"Ignoring --no-async-scheduling: {ROWS['--async-scheduling'].notice}",
    ]


def test_flags_for_qwens_states_are_not_said_to_be_for_other_models():
    [notice] = translated("m --mamba-ssm-cache-dtype float16 --gdn-prefill-backend triton").notices
    assert "recurrent states are always float32" in notice


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("m --lora-modules a=b c", "--lora-modules .* write each as NAME=SOURCE"),
        ("m --lora-modules a=b a=c", "two adapters are named 'a'"),
        ("m --uds x -pp 2", "--uds cannot be used: only HTTP.* --pipeline-parallel-size cannot"),
        ("m --task reward", "--task reward cannot be used: a model here generates, embeds"),
        ("m --pooler-config.enable_chunked_processing true", "enable_chunked_processing is not supported"),
        ("m -q gguf", "--quantization gguf cannot be used: that method is not supported"),
        ("m --load-format gguf", "--load-format gguf cannot be used: only safetensors"),
        ("m --structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace would change"),
        ("m --logprobs-mode cooked", "--logprobs-mode .* cannot be 'cooked'.*raw_logprobs"),
        ("m --max-logprobs -2", "--max-logprobs .* cannot be"),
        ("m -sc.method dflash", "it needs a model, which is the draft head"),
        ("m -sc.method mtp -sc.rejection_sample_method synthetic", "forced acceptance changes the tokens"),
        ("m -sc '{'", "--speculative-config { cannot be used: it is not JSON"),
        ("m --hf-overrides.a", "--hf-overrides.a needs a value"),
        ("m --seed", "--seed: expected one argument"),
        ("m --enable-loras", r"did you mean --enable-lora\?"),
        ("m --apikey=sesame", r"^--apikey is not a flag: did you mean --api-key\?$"),
        ("m --speed 3 --colour", "--speed is not a flag"),
        ("m --colour", "--colour is not a flag: see --help"),
        ("m --bind tcp://127.0.0.1:1", "does not take --bind"),
        ("m --api-key sesame ''", r"^--api-key \(PAGED_API_KEY\) cannot be that: [^']*$"),
        ("m --link-secret=", "--link-secret .* must not be empty"),
        (
            "--api-key sesame open m",
            "^the line has more than one MODEL: put each MODEL first, before the flags$",
        ),
        ("m --warmup=maybe", "--warmup cannot be 'maybe'"),
        ("m --config missing.yaml", "cannot read --config missing.yaml"),
    ],
)
def test_a_refusal_names_the_flag_and_the_cause(text, words):
    with pytest.raises(SetupError, match=words):
        given(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_way_to_the_line(encoding):
    lines = ["model: filed", "port: 1", "tensor_parallel_size: 4", "num-blocks: 5", "api-key: [clé, 7]", "seed:"]
    lines += ["enable-prefix-caching: false", "enable-lora: false", "hf-overrides: {rope_theta: 5}"]
    Path("c.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    filed = given("--config c.yaml")
    assert filed == {"model": "filed", "port": 1, "tensor_parallel_size": 4, "num_blocks": 5} | {
        "api_key": ["clé", "7"],
        "enable_lora": False,
        "enable_prefix_caching": False,
        "hf_overrides": {"rope_theta": 5},
    }
    typed = {"model": "typed", "tensor_parallel_size": 2, "num_blocks": 6}
    assert given("typed --tp 2 --num-blocks 6 --config=c.yaml") == filed | typed


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("port: 1\napi-key: sesame: x", "^--config c.yaml is not YAML: see line 2$"),
        ("- port", "must have lines such as"),
        ("grpc: true", "--grpc cannot be used"),
        ("config: c.yaml", "cannot name another"),
        ("api-kee: sesame", r"^--api-kee is not a flag: did you mean --api-key\?$"),
        ("api-key:", "gives api-key no value"),
        ("api_key: #sesame", "gives api-key no value"),
        ("api-key: []", "gives api-key no value"),
        ("api-key: sesame\napi-key: null", "gives api-key no value"),
        ("api-key: ''", "must not be empty"),
        ("api-key:\n  - sesame\n  -\n", "--api-key .* cannot be that"),
        ("link-secret:", "gives link-secret no value"),
    ],
)
def test_a_bad_config_file(text, words):
    Path("c.yaml").write_text(text)
    with pytest.raises(SetupError, match=words):
        given("--config c.yaml")


@pytest.mark.parametrize("text", ["0123456", "3.10", "1e3", "0x1F", "1_000", "12:30", "no", "2024-01-01", ".inf"])
def test_a_config_file_keeps_text_as_it_was_typed(text):
    lines = [f"{key}: {text}" for key in ("api-key", "link-secret", "revision", "model")]
    lines += ["served-model-name:", f"  - {text}", "lora-modules:", f"  - name: {text}", "    path: p"]
    Path("c.yaml").write_text("\n".join(lines))
    settings = parse_settings("serve", ["--config", "c.yaml"])
    assert settings.api_key == settings.served_model_name == [text]
    assert settings.link_secret == settings.revision == settings.model == settings.adapters[0].name == text


def test_a_config_file_takes_the_spellings_of_a_line():
    lines = ["tp: 2", "max-model-len: 4k", "no-warmup: yes", "gpu-memory: 0.5", "hf-token: true", "enforce-eager: on"]
    lines += [
        "speculative-config: {method: ngram, num_speculative_tokens: 3}",
        "hf-overrides:",
        "hf-overrides.a.b: [1]",
    ]
    lines += ["allowed-origins: ['http://localhost:3000']", "allowed-methods: ['*']", "grpc: false"]
    Path("c.yaml").write_text("\n".join(lines))
    assert translated("--config c.yaml").variables == {}
    assert given("--config c.yaml") == {
        "tensor_parallel_size": 2,
        "max_model_len": 4000,
        "warmup": False,
        "gpu_memory_utilization": 0.5,
        "speculative_tokens": 3,
        "hf_overrides": {"a": {"b": [1]}},
        "allowed_origins": ["http://localhost:3000"],
    }


def test_run_batch_has_flags_of_its_own():
    assert translated("m -i a -o b -O 3", "run-batch").settings == {"model": "m", "input_file": "a", "output_file": "b"}
    with pytest.raises(SetupError, match=r"^--output-file is required$"):
        parse_settings("run-batch", ["-i", "a"])
    with pytest.raises(SetupError, match="does not take --input-file"):
        given("-i a")


def test_help_lists_a_commands_own_flags(capsys):
    with pytest.raises(SystemExit) as exit:
        translated("m --help", "worker")
    text = capsys.readouterr().out
    assert exit.value.code == 0 and "--bind" in text and "--shutdown-timeout" in text and "--tp" in text
    assert "--port" not in text and "--enforce-eager" not in text


def test_a_token_alone_means_the_saved_one():
    assert translated("m --hf-token --download-dir /d").variables == {"HF_HUB_CACHE": "/d"}


def test_variables_are_refused_only_where_ignoring_them_would_matter(monkeypatch):
    harmless = {"VLLM_USE_MODELSCOPE": "False", "VLLM_MAX_N_SEQUENCES": "500", "VLLM_PLUGINS": "", "VLLM_API_KEY": "k"}
    for name, value in (harmless | {"VLLM_SERVICE_HOST": "192.0.2.1", "VLLM_PORT": "tcp://192.0.2.1:80"}).items():
        monkeypatch.setenv(name, value)
    [notice] = check_vllm_variables()
    assert notice.startswith("Ignoring VLLM_MAX_N_SEQUENCES, VLLM_USE_MODELSCOPE: ")
    for name in *REFUSED, *LIMITS:
        with monkeypatch.context() as patch, pytest.raises(SetupError, match=f"unset {name}"):
            patch.setenv(name, "1")
            check_vllm_variables()


def test_the_limits_that_are_quoted_are_ours():
    ours = body.MAX_BODY, fields.MAX_CHOICES, completions.MAX_COMPLETIONS, fields.MAX_STOPS, MAX_LISTED_TOKENS
    assert list(LIMITS.values()) == [*ours, jobs.MAX_TOKENIZED]


def test_the_page_has_the_table():
    """It lists every honoured flag, and each other row by its reason and the first of its flags."""
    sections = dict(re.findall(r"^### (\w+)\n(.*?)(?=^#)", PAGE, re.M | re.S))
    honoured = {flag for flag, row in ROWS.items() if row in HONOURED} | {"--config"}
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", sections["Honoured"], re.M))
    assert set(re.findall(r"`(--[a-z-]+)`", first_cells)) == honoured
    for kind, reason in (Accepted, "notice"), (Refused, "reason"):
        rows = re.findall(r"^\| (`.*?) \| (.*) \|$", sections[kind.__name__], re.M)
        written = {flag: text.replace("`", "").lower() for cell, text in rows for flag in re.findall("`(.*?)`", cell)}
        assert all(isinstance(ROWS[flag], kind) for flag in written)
        assert written == {flag: getattr(ROWS[flag], reason).replace("`", "").lower() for flag in written}
        assert {ROWS[flag] for flag in written} == {row for row in TABLE if isinstance(row, kind)}
    assert [name for name in (*REFUSED, *LIMITS) if f"`{name}`" not in PAGE] == []
