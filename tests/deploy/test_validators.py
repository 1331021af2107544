"""Each deployment file passes its platform's offline validator."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.deploy.files import ROOT

pytestmark = pytest.mark.tools

OVERRIDES = sorted(path.name for path in ROOT.glob("deploy/compose/*.yaml"))


def run(command, cwd=ROOT):
    env = {"PATH": os.environ["PATH"], "AWS_EC2_METADATA_DISABLED": "true"}
    done = subprocess.run(command, shell=True, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compose(*overrides):
    files = "".join(f" -f deploy/compose/{name}" for name in overrides)
    return json.loads(run(f"docker-compose -f compose.yaml{files} config --format json"))["services"]


@pytest.mark.parametrize(
    "command",
    [
        "hadolint Dockerfile.frontend Dockerfile.worker",
        "actionlint .github/workflows/*.yaml",
        "cfn-lint deploy/ecs/*.yaml",
        "promtool check config deploy/monitoring/prometheus.yml",
        "promtool test rules tests/deploy/alerts_test.yaml",
    ],
)
def test_validator_passes(command):
    run(command)


def test_every_kubernetes_resource_is_known_and_valid(tmp_path):
    built = run("kustomize build deploy/kubernetes")
    (tmp_path / "built.yaml").write_text(built)
    report = run("kubernetes-validate --strict built.yaml", tmp_path)
    assert report.count(" passed ") == len(list(yaml.safe_load_all(built)))  # an unknown kind is only a warning


def test_compose_needs_a_gpu_only_with_that_override():
    for count in range(len(OVERRIDES) + 1):
        for overrides in itertools.combinations(OVERRIDES, count):
            worker = compose(*overrides)["worker"]
            gpu = "gpu.yaml" in overrides
            assert worker["build"]["args"]["DEVICE"] == ("cuda" if gpu else "cpu")
            reserved = worker["deploy"]["resources"]["reservations"]
            assert reserved.keys() == ({"memory", "devices"} if gpu else {"memory"})
            assert not {"ports", "container_name"} & worker.keys()  # either would rule out --scale


def test_compose_makes_its_link_secret_at_random_and_once(tmp_path):
    entrypoint = compose()["secret"]["entrypoint"]
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def secret(volume):
        (tmp_path / volume).mkdir(exist_ok=True)
        subprocess.run(entrypoint, cwd=tmp_path / volume, env=env, check=True)
        return (tmp_path / volume / ".env").read_text()

    assert secret("mine") == secret("mine") != secret("yours")
    assert secret("mine").startswith("PAGED_LINK_SECRET=")
