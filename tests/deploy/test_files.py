"""The deployment files agree with the product and with each other, in ways that their validators do not check."""

import re
import shlex

import pytest

from paged.cli import app
from paged.defaults import PROCESS_BYTES
from paged_common.settings import FrontendSettings, WorkerSettings
from tests.deploy.files import ROOT, documents, values

PATTERNS = ["Dockerfile.*", "compose.yaml", "deploy/*/*.yaml", "docs/deploy.md"]
TEXT = "\n".join(path.read_text() for pattern in PATTERNS for path in ROOT.glob(pattern))
[ECS] = documents("deploy/ecs/service.yaml")
KUBERNETES = documents("deploy/kubernetes/*.yaml")
[COMPOSE] = documents("compose.yaml")
SIDES = {"frontend": FrontendSettings, "worker": WorkerSettings}


def container(platform, side):
    """The variables that it is given, and the seconds that it gets to stop."""
    if platform == "compose":
        service = COMPOSE["services"][side]
        defaults = {
            name: re.sub(r"\$\{\w+:-(.*)}", r"\1", text) for name, text in service.get("environment", {}).items()
        }
        return defaults, int(service["stop_grace_period"].removesuffix("s"))
    if platform == "ecs":
        [task] = ECS["Resources"][f"{side.title()}Task"]["Properties"]["ContainerDefinitions"]
        variables = {entry["Name"]: re.sub(r"\$\{.*?}", "x", entry["Value"]) for entry in task["Environment"]}
        defaults = {name: str(each["Default"]) for name, each in ECS["Parameters"].items() if "Default" in each}
        variables = {name: defaults.get(value, value) for name, value in variables.items()}
        return variables, task["StopTimeout"]
    [pod] = [
        d["spec"]["template"]["spec"] for d in KUBERNETES if d["kind"] == "Deployment" and side in values(d, "name")
    ]
    variables = {entry["name"]: entry["value"] for entry in pod["containers"][0].get("env", [])}
    return variables, pod["terminationGracePeriodSeconds"]


def test_every_variable_is_a_setting():
    settings = {f"PAGED_{name.upper()}" for side in SIDES.values() for name in side.model_fields}
    assert {"PAGED_MODEL"} <= set(re.findall(r"PAGED_[A-Z_]+", TEXT)) <= settings


def test_every_command_parses():
    commands = [*values(ECS, "Command"), *values(KUBERNETES, "args"), *values(KUBERNETES, "command")]
    commands = [words for words in commands if words[0] != "sleep"]
    commands += [shlex.split(words.replace(",", "")) for words in re.findall(r'CMD \[("(?!python).*)]', TEXT)]
    assert len(commands) > 6
    for words in commands:
        words = [word for word in words if word not in ("CMD", "paged")]
        assert words[0] in app
        app.parse_args(words, exit_on_error=False)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("platform", ["compose", "ecs", "kubernetes"])
def test_each_container_has_valid_settings_and_time_to_drain(platform, side, monkeypatch, tmp_path):
    variables, stop_seconds = container(platform, side)
    in_image = re.findall(r"(PAGED_\w+)=([^$\s]+)", (ROOT / f"Dockerfile.{side}").read_text())
    monkeypatch.chdir(tmp_path)
    for name, value in [*in_image, *variables.items(), ("PAGED_LINK_SECRET", "made at deployment")]:
        monkeypatch.setenv(name, value)
    settings = SIDES[side]()
    assert stop_seconds - 15 <= settings.shutdown_timeout < stop_seconds
    if side == "frontend":
        assert (settings.host, settings.port) == ("0.0.0.0", 8000)
        assert re.fullmatch(r"tcp://worker[.\w]*:5555", settings.workers)
    else:
        assert settings.bind == "tcp://0.0.0.0:5555"


def test_each_gpu_worker_has_host_memory_and_asks_for_that_and_for_its_processes():
    def default_of(text):
        return int(re.fullmatch(r"\$\{\w+:-(\d+)g?}", text)[1])

    [compose] = documents("deploy/compose/gpu.yaml")
    [size] = values(compose, "PAGED_KV_OFFLOADING_SIZE")
    [memory] = values(compose, "memory")
    [requests] = values(documents("deploy/kubernetes/worker.yaml"), "requests")
    in_ecs, in_kubernetes = (container(each, "worker")[0]["PAGED_KV_OFFLOADING_SIZE"] for each in ("ecs", "kubernetes"))
    for size_gib, memory_gib in [
        (default_of(size), default_of(memory)),
        (int(in_ecs), ECS["Parameters"]["WorkerMemory"]["Default"] / 1024),
        (int(in_kubernetes), int(requests["memory"].removesuffix("Gi"))),
    ]:
        assert 0 < size_gib <= memory_gib - PROCESS_BYTES / 2**30


def test_a_worker_has_as_long_to_load_again_as_it_had_to_start():
    def seconds_of(name):
        [probe] = values(documents("deploy/kubernetes/worker.yaml"), name)
        return probe.get("periodSeconds", 10) * probe["failureThreshold"]

    assert seconds_of("livenessProbe") >= seconds_of("startupProbe")
    [check] = values(ECS, "HealthCheck")
    assert check["Interval"] * check["Retries"] >= max(values(ECS, "HealthCheckGracePeriodSeconds"))


def test_no_health_check_fails_a_frontend_for_its_workers():
    in_ecs = set(values(ECS, "HealthCheckPath"))
    in_kubernetes = {probe["path"] for probe in values(KUBERNETES, "httpGet")}
    in_the_image = set(re.findall(r"urlopen\('http://[^/]*(/\w+)", TEXT))
    assert in_ecs == in_kubernetes == in_the_image == {"/live"}


@pytest.mark.parametrize("platform", ["compose", "kubernetes"])
def test_a_frontend_with_no_key_answers_to_its_service_name(platform):
    variables, _ = container(platform, "frontend")
    assert "frontend" in FrontendSettings(allowed_hosts=variables["PAGED_ALLOWED_HOSTS"]).allowed_hosts


def test_ecs_values_are_within_its_ranges():
    [check] = values(ECS, "HealthCheck")
    assert 5 <= check["Interval"] <= 300 and 2 <= check["Timeout"] <= 60
    assert 1 <= check["Retries"] <= 10 and 0 <= check["StartPeriod"] <= 300
    assert max(values(ECS, "StopTimeout")) <= 120


def test_kubernetes_selectors_pick_the_pods_of_the_same_name():
    deployments = [document for document in KUBERNETES if document["kind"] == "Deployment"]
    labels = {each["metadata"]["name"]: each["spec"]["template"]["metadata"]["labels"] for each in deployments}
    for document in KUBERNETES:
        spec = document.get("spec", {})
        if selector := spec.get("selector") or spec.get("podSelector"):
            assert selector.get("matchLabels", selector) == labels[document["metadata"]["name"]]
    assert list(values(list(values(KUBERNETES, "from")), "matchLabels")) == [labels["frontend"]]


def test_the_autoscaler_reads_the_metric_that_the_adapter_serves():
    [metric] = values(KUBERNETES, "metric")
    assert list(values(documents("deploy/monitoring/prometheus-adapter.yaml"), "as")) == [metric["name"]]
