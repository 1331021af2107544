"""Models from a real S3 server, SeaweedFS, on loopback."""

import json
import logging
import os
import random
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise
from pathlib import Path
from uuid import uuid4

import boto3
import pytest
from botocore.exceptions import BotoCoreError, ClientError

from paged_common.sources.model_files import INDEX, fetch_model
from paged_inference_engine import SetupError
from tests.servers import free_port

pytestmark = pytest.mark.tools

KEYS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummysecret"}
UPLOAD = Path(__file__).parents[2] / "deploy/upload_model.py"
SMALL_FILES = {"config.json": b"{}", "tokenizer.json": b"[1]", "chat_template.jinja": b"{{ messages }}"}
MODEL = SMALL_FILES | {
    INDEX: json.dumps({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}).encode(),
    "a.safetensors": random.Random(0).randbytes(2**20),
    "b.safetensors": random.Random(1).randbytes(20 * 2**20),  # goes up in parts and comes down in ranges
}


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = {name: free_port() for name in names}
    folder = tmp_path_factory.mktemp("weed")
    command = "weed server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3 -s3.port.iceberg=0"
    command += " -master.peers=none -master.volumeSizeLimitMB=128" + "".join(
        f" -{name}={port}" for name, port in ports.items()
    )
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "S3_"))]:
            patch.delenv(name)
        settings = KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}", "AWS_CONFIG_FILE": os.devnull}
        settings |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
        for name, value in settings.items():
            patch.setenv(name, value)
        server = subprocess.Popen(command.split(), cwd=folder, stderr=subprocess.DEVNULL)
        try:
            client = boto3.Session().client("s3")
            for _ in range(200):
                with suppress(BotoCoreError, ClientError):
                    client.put_object(Bucket="models", Key="ready", Body=b"yes")
                    break
                time.sleep(0.3)
            yield client
        finally:
            server.kill()
            server.wait()


@pytest.fixture
def prefix(s3, tmp_path, monkeypatch):
    """A new copy of MODEL, uploaded by the script that operators use, and an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    prefix = f"mes modèles/{uuid4().hex}"
    for name, data in MODEL.items():
        (tmp_path / name).write_bytes(data)
    subprocess.run([sys.executable, UPLOAD, tmp_path, f"s3://models/{prefix}"], check=True)
    return prefix


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if not file.name.endswith(".stamp")}


def start_fetch(prefix):
    code = "import logging, sys; from paged_common.sources.model_files import fetch_model; "
    code += "logging.basicConfig(level='INFO')"
    command = [sys.executable, "-c", f"{code}; fetch_model(sys.argv[1], weights=True)", f"s3://models/{prefix}"]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


@contextmanager
def faulty_network(fault):
    """Passes what the server sends through `fault(data) -> data`. No data cuts the connection."""
    port = int(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2])

    def pipe(source, sink, change):
        with suppress(OSError), source:
            while data := change(source.recv(2**16)):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while client := listener.accept()[0]:
                server = socket.create_connection(("127.0.0.1", port))
                threading.Thread(target=pipe, args=[client, server, bytes], daemon=True).start()
                threading.Thread(target=pipe, args=[server, client, fault], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        threading.Thread(target=accept, daemon=True).start()
        yield


def middle_of(name):
    return MODEL[name][700_000:700_008]


def test_only_needed_files_are_fetched_and_only_when_changed(s3, prefix, tmp_path, caplog):
    for stray in ("consolidated.safetensors", "onnx/config.json", "..%2F..%2Fconfig.json"):
        s3.put_object(Bucket="models", Key=f"{prefix}/{stray}", Body=b"stray")
    url = f"s3://models/{prefix}"
    caplog.set_level(logging.INFO, "paged.files")
    assert contents(fetch_model(url, weights=False)) == SMALL_FILES
    assert contents(fetch_model(url + "/", weights=True)) == MODEL
    assert any(message.endswith("%") for message in caplog.messages)

    caplog.clear()
    s3.put_object(Bucket="models", Key=f"{prefix}/tokenizer.json", Body=b"[2]")
    s3.delete_object(Bucket="models", Key=f"{prefix}/chat_template.jinja")
    files = contents(fetch_model(url, weights=True))
    assert files["tokenizer.json"] == b"[2]" and "chat_template.jinja" not in files
    assert len(caplog.messages) == 1


def test_variables_name_prefixes(s3, prefix, tmp_path, monkeypatch):
    s3.put_object(Bucket="models", Key=f"{prefix}/text/tokenizer.json", Body=b"[3]")
    variables = {"S3_BUCKET": "models", "S3_KEY_CHECKPOINT": prefix, "S3_KEY_TOKENIZER": f"{prefix}/text/"}
    for name, value in (variables | {"CHECKPOINT_PATH": "ckpt", "TOKENIZER_PATH": "text"}).items():
        monkeypatch.setenv(name, value)
    files = contents(fetch_model(None, weights=True))
    assert files["tokenizer.json"] == (tmp_path / "text/tokenizer.json").read_bytes() == b"[3]"
    assert files["b.safetensors"] == (tmp_path / "ckpt/b.safetensors").read_bytes() == MODEL["b.safetensors"]


@pytest.mark.parametrize("path", ["out/mine.safetensors", "out", ""])
def test_variables_name_single_objects(prefix, tmp_path, monkeypatch, path):
    variables = {"S3_KEY_CHECKPOINT": f"{prefix}/a.safetensors", "S3_KEY_TOKENIZER": f"{prefix}/tokenizer.json"}
    for name, value in (variables | {"S3_BUCKET": "models", "CHECKPOINT_PATH": path}).items():
        monkeypatch.setenv(name, value)
    assert contents(fetch_model(None, weights=False)) == SMALL_FILES
    assert contents(fetch_model(None, weights=True)) == SMALL_FILES | {"model.safetensors": MODEL["a.safetensors"]}
    assert (tmp_path / path).exists()


def test_processes_that_share_a_cache_download_each_file_once(prefix):
    fetches = [start_fetch(prefix) for _ in range(3)]
    logs = "".join(fetch.communicate()[1] for fetch in fetches)
    assert [fetch.returncode for fetch in fetches] == [0, 0, 0], logs
    assert logs.count("MiB)") == len(MODEL)
    assert contents(fetch_model(f"s3://models/{prefix}", weights=True)) == MODEL


def test_a_killed_download_leaves_no_partial_file_and_the_next_start_completes_it(prefix, tmp_path):
    reached, killed = threading.Event(), threading.Event()

    def stall(data):
        if middle_of("b.safetensors") in data:
            reached.set()
            killed.wait(60)
        return data

    with faulty_network(stall), start_fetch(prefix) as fetch:
        assert reached.wait(60)
        fetch.kill()
    killed.set()
    [folder] = (tmp_path / "cache/paged/s3").iterdir()
    assert (folder / ".b.safetensors.part").exists() and not (folder / "b.safetensors").exists()
    assert contents(fetch_model(f"s3://models/{prefix}", weights=True)) == MODEL


def test_a_cut_connection_is_retried(prefix):
    cuts = [b""]
    with faulty_network(lambda data: cuts.pop() if cuts and middle_of("b.safetensors") in data else data):
        assert contents(fetch_model(f"s3://models/{prefix}", weights=True)) == MODEL
    assert not cuts


@pytest.mark.parametrize("name", ["a.safetensors", "b.safetensors"])
def test_damaged_bytes_never_land(prefix, tmp_path, name):
    damage = faulty_network(lambda data: data.replace(middle_of(name), bytes(8)))
    with damage, pytest.raises(SetupError, match="checksum"):
        fetch_model(f"s3://models/{prefix}", weights=True)
    assert not [*tmp_path.glob(f"cache/**/{name}"), *tmp_path.glob("cache/**/*.part")]


@pytest.mark.parametrize("cuts", [(7, 13), (5, 14)])  # the first has as many parts as even ones of 7 MiB would make
def test_an_upload_in_uneven_parts_is_checked_too(s3, prefix, cuts):
    name, edges = "b.safetensors", [0, *(cut * 2**20 for cut in cuts), None]
    upload = {"Bucket": "models", "Key": f"{prefix}/{name}"}
    upload["UploadId"] = s3.create_multipart_upload(**upload)["UploadId"]
    parts = [
        {"PartNumber": n, "ETag": s3.upload_part(**upload, PartNumber=n, Body=MODEL[name][start:end])["ETag"]}
        for n, (start, end) in enumerate(pairwise(edges), 1)
    ]
    s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
    damage = faulty_network(lambda data: data.replace(middle_of(name), bytes(8)))
    with damage, pytest.raises(SetupError, match="checksum"):
        fetch_model(f"s3://models/{prefix}", weights=True)
    assert contents(fetch_model(f"s3://models/{prefix}", weights=True)) == MODEL


def test_a_full_disk_says_so(prefix):
    folder = fetch_model(f"s3://models/{prefix}", weights=False)
    (folder / ".b.safetensors.part").symlink_to("/dev/full")
    with pytest.raises(SetupError, match="No space left on device"):
        fetch_model(f"s3://models/{prefix}", weights=True)
    assert contents(fetch_model(f"s3://models/{prefix}", weights=True)) == MODEL


def test_faults_name_their_cause(s3, prefix, monkeypatch):
    def fault(url=f"s3://models/{prefix}"):
        with pytest.raises(SetupError) as caught:
            fetch_model(url, weights=True)
        [line] = str(caught.value).splitlines()
        return line

    assert "no files at s3://models/nothing/" in fault("s3://models/nothing")
    assert "NoSuchBucket" in fault("s3://no-bucket/x")
    assert "check the URL" in fault("s3://")
    s3.delete_object(Bucket="models", Key=f"{prefix}/b.safetensors")
    assert "no b.safetensors" in fault()
    s3.put_object(Bucket="models", Key=f"{prefix}/{INDEX}", Body=b'{"weight_map": {"x": "../a.safetensors"}}')
    assert "beside it" in fault()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "access denied" in fault()
    for name in KEYS:
        monkeypatch.delenv(name)
    assert "no AWS credentials" in fault()


def test_credentials_come_from_the_task_role(prefix, monkeypatch):
    class Agent(BaseHTTPRequestHandler):
        def do_GET(self):
            role = dict(zip(["AccessKeyId", "SecretAccessKey"], KEYS.values(), strict=True))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(role | {"Token": "", "Expiration": "2999-01-01T00:00:00Z"}).encode())

    for name in KEYS:
        monkeypatch.delenv(name)
    with HTTPServer(("127.0.0.1", 0), Agent) as agent:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"http://127.0.0.1:{agent.server_port}/")
        threading.Thread(target=agent.serve_forever, daemon=True).start()
        assert contents(fetch_model(f"s3://models/{prefix}", weights=False)) == SMALL_FILES
        agent.shutdown()


def test_a_template_in_a_subfolder_comes_too(s3, prefix):
    name = "additional_chat_templates/tool_use.jinja"
    s3.put_object(Bucket="models", Key=f"{prefix}/{name}", Body=b"{{ tools }}")
    assert (fetch_model(f"s3://models/{prefix}", weights=False) / name).read_text() == "{{ tools }}"


def test_an_upload_that_fails_says_why_in_one_line(prefix, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    result = subprocess.run([sys.executable, UPLOAD, tmp_path, "s3://models/other"], capture_output=True, text=True)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "SignatureDoesNotMatch" in line
