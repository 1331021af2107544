"""A real Prometheus scrapes two frontends that share a worker, and answers every query that we ship."""

import json
import math
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.deploy.files import ROOT, documents, values
from tests.servers import HTTP, Paged, Server, byte_model, free_endpoint, free_port, wait_until

pytestmark = pytest.mark.tools

KEY = "test-key"
MONITORING = ROOT / "deploy/monitoring"
PANELS = [query.replace("$__rate_interval", "1m") for query in values(documents("deploy/*/dashboard.json"), "expr")]
ALERTS = list(values(documents("deploy/monitoring/alerts.yaml"), "expr"))
[QUEUE_DEPTH] = values(documents("deploy/monitoring/prometheus-adapter.yaml"), "metricsQuery")
QUEUE_DEPTH = QUEUE_DEPTH.replace("<<.LabelMatchers>>", 'job="paged"')


# The kinds of query that vLLM's dashboard makes. KEDA and the Gateway API inference extension read the gauges.
SERVED = '{model_name="served"}'
VLLM_GAUGES = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
VLLM_HISTOGRAMS = [
    *("e2e_request_latency_seconds", "time_to_first_token_seconds", "inter_token_latency_seconds"),
    *("request_time_per_output_token_seconds", "request_queue_time_seconds", "request_prefill_time_seconds"),
    *("request_decode_time_seconds", "request_prompt_tokens", "request_generation_tokens"),
    "request_max_num_generation_tokens",
]
VLLM_PANELS = [
    *(f"vllm:{name}{SERVED}" for name in VLLM_GAUGES),
    *(f"rate(vllm:{name}_tokens_total{SERVED}[1m])" for name in ("prompt", "generation")),
    f"sum by(finished_reason) (increase(vllm:request_success_total{SERVED}[1m]))",
    *(f"histogram_quantile(0.99, sum by(le) (rate(vllm:{name}_bucket{SERVED}[1m])))" for name in VLLM_HISTOGRAMS),
    *(f"rate(vllm:{name}_sum{SERVED}[1m]) / rate(vllm:{name}_count{SERVED}[1m])" for name in VLLM_HISTOGRAMS),
]


class Deployment:
    def __init__(self, stack, folder):
        self.stack, self.model, self.endpoint = stack, byte_model(folder / "model"), free_endpoint()
        self.start_worker()
        flags = "--workers", self.endpoint, "--served-model-name", "served"
        flags += "--api-key", KEY  # Prometheus has none, so it sees the workers under pseudonyms
        self.frontends = [stack.enter_context(Server("frontend", self.model, *flags)) for _ in "ab"]
        [config] = documents("deploy/monitoring/prometheus.yml")
        targets = [f"127.0.0.1:{frontend.wait_ready().port}" for frontend in self.frontends]
        config["global"] = {"scrape_interval": "250ms", "evaluation_interval": "1s"}
        config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
        config["scrape_configs"][0] |= {"dns_sd_configs": [], "static_configs": [{"targets": targets}]}
        (folder / "prometheus.yml").write_text(json.dumps(config))
        self.address = f"127.0.0.1:{free_port()}"
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        prometheus = stack.enter_context(
            subprocess.Popen([*command, f"--web.listen-address={self.address}"], cwd=folder)
        )
        stack.callback(prometheus.kill)
        self.frontends[0].wait_for(lambda: HTTP.get(f"http://{self.address}/-/ready").is_success)
        wait_until(lambda: self.query("count(rate(paged_preemptions_total[1m]))") == [2], 60)

    def start_worker(self):
        worker = Paged("worker", self.model, "--bind", self.endpoint, "--max-num-seqs", 1, fake=True)
        self.worker = self.stack.enter_context(worker)

    def query(self, query):
        answer = HTTP.post(f"http://{self.address}/api/v1/query", data={"query": query}).json()
        assert answer["status"] == "success", (query, answer)
        return [float(series["value"][1]) for series in answer["data"]["result"]]


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with ExitStack() as stack:
        yield Deployment(stack, tmp_path_factory.mktemp("monitoring"))


def test_queries_give_true_figures_across_frontends_and_a_worker_restart(deployment):
    query = deployment.query

    def vllm(series):
        [total] = query(f"sum(vllm:{series})")
        return total

    def generate(server):
        return HTTP.post(f"{server.url}/generate", json={"prompt": "Hi", "max_tokens": 500}, headers={"x-api-key": KEY})

    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(generate, each) for each in deployment.frontends]
        wait_until(lambda: query(QUEUE_DEPTH) == [1] and query("sum(paged_waiting_requests)") == [2])
        wait_until(lambda: [vllm(name) for name in VLLM_GAUGES] == [1, 1, 2 * 32 / 256])  # each sees the one pool
        os.kill(deployment.worker.process.pid, signal.SIGKILL)
        wait_until(lambda: query(QUEUE_DEPTH) == [2] and query('count(ALERTS{alertname="PagedNoWorker"})') == [2])
        wait_until(lambda: [vllm(name) for name in VLLM_GAUGES] == [0, 2, 0])
        deployment.start_worker()
        assert [reply.result().status_code for reply in replies] == [200, 200]
    wait_until(lambda: query('sum(paged_requests_total{outcome="completed"})') == [2])
    assert query("sum(paged_generated_tokens_total)") == [1000]
    assert query("sum(paged_resumes_total)") == [2]
    assert (vllm("prompt_tokens_total"), vllm("generation_tokens_total")) == (4, 1000)
    assert vllm('request_success_total{finished_reason="length"}') == vllm("request_success_total") == 2
    assert [vllm(f'request_generation_tokens_bucket{{le="{edge}"}}') for edge in (200.0, 500.0)] == [0, 2]
    assert vllm("inter_token_latency_seconds_count") == 998
    assert vllm("inter_token_latency_seconds_sum") == pytest.approx(vllm("request_decode_time_seconds_sum"), abs=0.1)
    assert vllm('cache_config_info{block_size="16", num_gpu_blocks="256"}') == 2
    for panel in PANELS + VLLM_PANELS:
        assert query(panel) and all(map(math.isfinite, query(panel))), panel


def test_every_metric_that_a_query_names_exists(deployment):
    names = set(re.findall(r"paged_\w+", " ".join([*PANELS, *ALERTS, QUEUE_DEPTH])))
    outcomes = "|".join(re.findall(r'outcome=~?"(.*?)"', " ".join(ALERTS))).split("|")
    series = [*names, *(f'paged_requests_total{{outcome="{outcome}"}}' for outcome in outcomes)]
    assert len(series) > 15 and [name for name in series if not deployment.query(name)] == []


def test_the_metrics_follow_prometheus_conventions(deployment):
    """All but vLLM's, whose names have a colon."""
    ours = [line for line in deployment.frontends[0].get("/metrics").text.splitlines(True) if "vllm:" not in line]
    subprocess.run(["promtool", "check", "metrics"], input="".join(ours), text=True, check=True)
