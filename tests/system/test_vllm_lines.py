"""Launch lines as they are written for vLLM, with `vllm` changed to `paged`. Each test checks what its flags did."""

import json
import shlex
import shutil
import ssl
import subprocess
from string import Template

import httpx
import pytest

from tests.common.stores import COMMIT, mock_hub
from tests.fake_engine.fake_engine import expected_text
from tests.servers import Server, serve
from tests.system.test_commands import complaint

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def launch(model, tmp_path):
    """Starts a line in `tmp_path`. $MODEL is a model for the fake engine, unless another is given."""

    def start(line, model=model, fake=True, **env):
        program, *arguments = (Template(word).substitute(MODEL=model) for word in shlex.split(line))
        assert program == "vllm"
        env |= {"FAKE_CONFIG_FILE": str(tmp_path / "engine.json"), "XDG_CACHE_HOME": str(tmp_path / "cache")}
        server = Server(*arguments, fake=fake, env=env, cwd=tmp_path)
        try:
            server.wait_for_log("Ready at")
        except BaseException:
            server.kill()
            raise
        return server

    return start


@pytest.fixture
def engine_settings(tmp_path):
    return lambda: json.loads((tmp_path / "engine.json").read_text())


def text(server, **body):
    return server.post("/generate", prompt="Hi", **body).json()["text"]


def test_a_recipe_with_parsers_and_several_names(launch, engine_settings):
    line = """vllm serve $MODEL --served-model-name qwen gpt-4o --tensor-parallel-size 1 --max-model-len 2K
        --gpu-memory-utilization 0.85 --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3
        --trust-remote-code --kv-cache-dtype fp8 --no-enable-prefix-caching --disable-log-requests"""
    with launch(line, VLLM_ATTENTION_BACKEND="FLASHINFER") as server:
        listed = server.get("/v1/models").json()["data"]
        assert [(each["id"], each["max_model_len"]) for each in listed] == [("qwen", 2048), ("gpt-4o", 2048)]
        assert server.post("/v1/chat/completions", model="gpt-4o", messages=HI, max_tokens=2).json()["model"] == "qwen"
        assert server.post("/v1/chat/completions", model="other", messages=HI).status_code == 404
        assert server.series("vllm:generation_tokens_total", model_name="qwen") == [2]
        assert "Ignoring --enable-auto-tool-choice, --tool-call-parser, --reasoning-parser: " in server.log
        assert "Ignoring --trust-remote-code: no code" in server.log and "Ignoring VLLM_ATTENTION_BACKEND" in server.log
    assert engine_settings().items() >= {"gpu_memory_utilization": 0.85, "kv_cache_dtype": "int8"}.items()
    assert engine_settings()["enable_prefix_caching"] is False


def test_a_pod_with_a_key_in_vllms_variable_and_a_service_named_paged(launch):
    service = {"PAGED_SERVICE_HOST": "192.0.2.1", "PAGED_PORT": "tcp://192.0.2.1:80", "PAGED_PORT_80_TCP_PORT": "80"}
    line = "vllm serve --model $MODEL --host 127.0.0.1 --root-path /llm --disable-fastapi-docs --uvicorn-log-level info"
    with launch(line, VLLM_API_KEY="sesame", **service) as server:
        key = {"Authorization": "Bearer sesame"}
        for path in "/v1/models", "/llm/v1/models":
            assert (server.get(path).status_code, server.get(path, headers=key).status_code) == (401, 200)
        assert [server.get(path, headers=key).status_code for path in ("/docs", "/openapi.json")] == [404, 404]
        assert all(
            server.get(path).is_success for path in ("/llm/health", "/static/style.css", "/llm/static/style.css")
        )
        assert "sesame" not in server.log and "not a setting" not in server.log


@pytest.fixture
def certificate(tmp_path):
    """It signs itself, and serves the server and a client alike."""
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem -days 1"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), *names.split()], cwd=tmp_path, check=True, capture_output=True)
    return tmp_path / "cert.pem", tmp_path / "key.pem"


@pytest.mark.tools
def test_mutual_tls_and_two_keys(launch, certificate):
    line = """vllm serve $MODEL --api-key old new --ssl-keyfile key.pem --ssl-certfile cert.pem --ssl-ca-certs cert.pem
        --ssl-cert-reqs 2 --ssl-ciphers ECDHE-ECDSA-AES256-GCM-SHA384 --enable-request-id-headers"""
    with launch(line, VLLM_API_KEY="beaten") as server:
        url, trust = f"https://127.0.0.1:{server.port}", ssl.create_default_context(cafile=certificate[0])
        assert f"Ready at {url}" in server.log

        def ask(key):
            body = {"prompt": "Hi", "max_tokens": 5, "temperature": 0, "stream": True}
            headers = {"Authorization": f"Bearer {key}"}
            return httpx.post(f"{url}/v1/completions", json=body, headers=headers, verify=trust, trust_env=False)

        for refused in lambda: server.get("/health"), lambda: ask("new"):  # in the clear, and with no certificate
            with pytest.raises(httpx.TransportError):
                refused()
        trust.load_cert_chain(*certificate)
        assert [ask(key).status_code for key in ("old", "new", "beaten", '["old", "new"]')] == [200, 200, 401, 401]
        assert ask("new").text.endswith("data: [DONE]\n\n")
        trust.maximum_version = ssl.TLSVersion.TLSv1_2
        assert ask("new").is_success
        trust.set_ciphers("ECDHE-ECDSA-AES128-GCM-SHA256")
        with pytest.raises(httpx.TransportError):
            ask("new")


@pytest.mark.tools
def test_a_bad_certificate_is_one_line(model, certificate, tmp_path):
    lock = "openssl pkey -in key.pem -out locked.pem -aes256 -passout pass:sesame"
    subprocess.run(lock.split(), cwd=tmp_path, check=True)
    for flags, words in [
        ("--ssl-keyfile key.pem", "need --ssl-certfile"),
        ("--ssl-certfile cert.pem", "cert.pem with no --ssl-keyfile"),
        ("--ssl-certfile cert.pem --ssl-keyfile lost.pem", "lost.pem (No such file"),
        ("--ssl-certfile cert.pem --ssl-keyfile locked.pem", "has a password"),
        ("--ssl-certfile cert.pem --ssl-keyfile key.pem --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
    ]:
        assert words in complaint("frontend", model, "--port", 0, *flags.split(), cwd=tmp_path)


def test_a_config_file_with_template_defaults(launch, model, engine_settings, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }} {{ enable_thinking }} {{ tone }}")
    (tmp_path / "config.yaml").write_text(
        f"""
        model: {model}
        max_model_len: 512
        max-num-seqs: 8
        enforce-eager: true
        chat-template: chat.jinja
        default-chat-template-kwargs: {{enable_thinking: false, tone: dry}}
        allowed-origins: [https://app.example]
        """,
        encoding="utf-8",
    )
    with launch("vllm serve --config config.yaml --max-num-seqs 4") as server:

        def prompt(**body):
            return bytes(server.post("/tokenize", messages=HI, **body).json()["tokens"])

        assert (prompt(), prompt(chat_template_kwargs={"enable_thinking": True})) == (b"Hi False dry", b"Hi True dry")
        reply = server.post("/v1/chat/completions", messages=HI, max_tokens=5, temperature=0).json()
        assert reply["choices"][0]["message"]["content"] == expected_text("Hi False dry", 5)
        assert "access-control-allow-origin" in server.get("/health", headers={"Origin": "https://app.example"}).headers
    assert engine_settings().items() >= {"max_model_len": 512, "max_num_seqs": 4}.items()


@pytest.fixture
def greedy(model, tmp_path):
    """A model whose authors recommend no sampling."""
    folder = shutil.copytree(model, tmp_path / "greedy")
    (folder / "generation_config.json").write_text('{"do_sample": false, "max_new_tokens": 3}')
    return folder


@pytest.mark.slow
def test_a_seed_repeats_a_run_and_the_models_defaults_can_be_dropped(launch, greedy):
    def run(seed):
        with launch(f"vllm serve $MODEL --seed {seed} --generation-config vllm", greedy) as server:
            assert text(server, max_tokens=9, seed=5) == expected_text("Hi", 9, seed=5)
            return [text(server, max_tokens=9) for _ in range(8)]

    first = run(42)
    assert len(set(first)) > 1 and first == run(42) != run(1024)


@pytest.mark.slow
def test_another_generation_config_with_overrides(launch, greedy):
    line = """vllm serve $MODEL --generation-config greedy --override-generation-config '{"max_new_tokens": 7}'"""
    with launch(line) as server:
        assert {text(server, max_tokens=50) for _ in range(8)} == {expected_text("Hi", 7)}
        assert text(server, max_tokens=4, temperature=1, seed=5) == expected_text("Hi", 4, seed=5)
        assert len(server.post("/v1/chat/completions", messages=HI).json()["choices"][0]["message"]["content"]) == 7


@pytest.mark.slow
def test_a_default_that_cannot_be_kept_stops_start_up(model):
    for flags, words in [
        (["--override-generation-config.num_beams=4"], "cannot set num_beams"),
        (["--override-generation-config.top_p=7"], "--override-generation-config: top_p"),
        (["--override-generation-config.max_new_tokens=many"], "max_new_tokens must be a whole number"),
        (["--generation-config=nowhere"], "takes auto, vllm or a folder"),
        (["--default-chat-template-kwargs.messages=1"], "cannot set messages"),
    ]:
        assert words in complaint("frontend", model, "--port", 0, *flags)


@pytest.mark.slow
def test_data_parallel_with_ngram_drafts(launch, engine_settings):
    line = """vllm serve $MODEL -dp 2 --api-server-count=2 --max_num_batched_tokens 64k --block-size 32 -O3
        --speculative-config.method ngram --speculative-config.num_speculative_tokens 4 --num-gpu-blocks-override 64
        --compilation-config '{"cudagraph_mode": "PIECEWISE"}' --enable-expert-parallel --device cpu -pp 1"""
    with launch(line).wait_ready(2) as server:
        assert len(server.process.children()) == 4 and server.metrics()["total_blocks"] == 128
        for _ in range(10):
            text(server, max_tokens=3)
        server.wait_for(lambda: server.series("vllm:e2e_request_latency_seconds_count") == [10])
        assert server.series("vllm:request_generation_tokens_bucket", le="5.0") == [10]
    expected = {"speculative_tokens": 4, "max_num_batched_tokens": 32768, "block_size": 32}
    assert engine_settings().items() >= (expected | {"enable_expert_parallel": True}).items()


@pytest.mark.slow
def test_a_pinned_revision_with_a_token_and_a_download_folder(launch, model, tmp_path):
    files = {name: (model / name).read_text(encoding="utf-8") for name in ("config.json", "tokenizer.json")}
    line = """vllm serve org/model --revision v2 --tokenizer $MODEL --hf-token hf_dummy --download-dir weights
        --load-format dummy --max-model-len auto"""
    with (
        mock_hub(files, revision="v2", token="hf_dummy") as hub,
        launch(line, HF_ENDPOINT=hub, HF_HOME=str(tmp_path / "home"), HF_HUB_OFFLINE="0") as server,
    ):
        assert server.post("/v1/chat/completions", messages=HI, max_tokens=2).is_success  # the hub has no template
    assert (tmp_path / "weights/models--org--model/refs/v2").read_text() == COMMIT


@pytest.mark.slow
def test_a_longer_context_by_yarn_on_the_real_engine(launch, tiny, tmp_path):
    def scores(server):
        body = {"prompt": "long " * 120, "max_tokens": 0, "echo": True, "logprobs": 0}
        return server.post("/v1/completions", **body).json()["choices"][0]["logprobs"]["token_logprobs"]

    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    edited = shutil.copytree(tiny, tmp_path / "edited")
    config = json.loads((tiny / "config.json").read_text())
    config["rope_parameters"] = yarn | {"rope_theta": config["rope_parameters"]["rope_theta"]}
    (edited / "config.json").write_text(json.dumps(config))
    line = f"""vllm serve $MODEL --hf-overrides '{json.dumps({"rope_scaling": yarn})}' --max-model-len 2k
        --dtype float --num-gpu-blocks-override 200 --enable-chunked-prefill"""
    with launch(line, tiny, fake=False) as overridden, serve(edited, "--dtype", "float32", "--num-blocks", 200) as same:
        assert "float32, context 2,000 tokens" in overridden.log
        assert scores(overridden) == scores(same)


@pytest.mark.slow
def test_half_precision_on_two_ranks_of_the_real_engine(launch, tiny):
    line = """vllm serve $MODEL -tp 2 --dtype half --distributed-executor-backend mp --disable-custom-all-reduce
        --load-format safetensors --num-gpu-blocks-override 32 --block-size 1 --max-num-queued-reqs 1k"""
    with launch(line, tiny, fake=False) as server:
        assert "on cpu, float16" in server.log
        [worker] = [child for child in server.process.children() if child.pid == server.ready_workers()[0]["pid"]]
        assert len(worker.children()) == 1
        assert server.post("/generate", prompt="Hi", max_tokens=4, ignore_eos=True).json()["finish_reason"] == "length"
        assert server.series("vllm:cache_config_info", block_size="16", num_gpu_blocks="32") == [1]
