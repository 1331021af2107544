"""As much of Hugging Face and of S3 as their real clients need to fetch small files, on loopback."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

COMMIT = "c0" * 20


@contextmanager
def serving(answer, token=None):
    """Yields the URL of a server whose every reply is `answer(url) -> (status, headers, text)`, or else 401."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            let_in = not token or self.headers["Authorization"] == f"Bearer {token}"
            status, headers, text = answer(urlsplit(self.path)) if let_in else (401, {}, "")
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(text.encode()), "X-Request-Id": "Root=1-2"}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(text.encode())

        do_HEAD = do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def md5(text):
    return hashlib.md5(text.encode()).hexdigest()


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def mock_hub(files=None, refusal=None, only="", revision="main", token=None, in_transit=str):
    """One model with `files`. `refusal` is the reply to every path that ends with `only`.

    `in_transit(text)` gives what arrives of a weights file.
    """

    def listed(name, text):
        entry = {"type": "file", "path": name, "size": len(text), "oid": md5(text)}
        if name.endswith(".safetensors"):
            entry["lfs"] = {"oid": sha256(text), "size": len(text), "pointerSize": 130}
        return entry

    def answer(url):
        path = url.path
        if refusal and path.endswith(only):
            return refusal
        if "/revision/" in path and not path.endswith((f"/{revision}", COMMIT)):
            return 404, {"X-Error-Code": "RevisionNotFound"}, ""
        if "/resolve/" in path:
            text = files[path.partition("/resolve/")[2].partition("/")[2]]
            if path.endswith(".safetensors"):
                return 200, {"ETag": f'"{sha256(text)}"', "X-Repo-Commit": COMMIT}, in_transit(text)
            return 200, {"ETag": f'"{md5(text)}"', "X-Repo-Commit": COMMIT}, text
        if "/tree/" in path:
            return 200, {}, json.dumps([listed(name, text) for name, text in files.items()])
        return 200, {}, json.dumps({"id": "some/model", "sha": COMMIT})

    return serving(answer, token)


def mock_s3(objects, headers=None, part_sizes=None):
    """One bucket, whose every listing has all of `objects`. Each has these `headers`, and parts of these sizes."""

    def answer(url):
        if key := url.path[1:].partition("/")[2]:
            if part := parse_qs(url.query).get("partNumber"):
                return 206, {}, "?" * part_sizes[int(part[0]) - 1]
            return 200, {"ETag": f'"{md5(objects[key])}"'} | (headers or {}), objects[key]
        entries = "".join(
            f'<Contents><Key>{key}</Key><ETag>"{md5(text)}"</ETag><Size>{len(text)}</Size></Contents>'
            for key, text in objects.items()
        )
        return 200, {}, f"<ListBucketResult>{entries}</ListBucketResult>"

    return serving(answer)


def use_s3(url, monkeypatch):
    """Points boto3 at this server, with dummy keys and none of the caller's settings."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    env = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_EC2_METADATA_DISABLED": "true"}
    env |= {"AWS_ENDPOINT_URL": url, "AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
