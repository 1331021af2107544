import json
import os
import pty
import signal
import subprocess
import sys
from functools import partial

import pytest

from tests.common.stores import serving
from tests.fake_engine.fake_engine import expected_text
from tests.servers import byte_model, free_port, serve


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model, slow = byte_model(tmp_path_factory.mktemp("model")), {"FAKE_STEP_SECONDS": "0.02"}
    with serve(model, "--api-key", "sesame", "--max-model-len", 900, fake=True, env=slow) as server:
        yield server


@pytest.fixture
def chat(server, tmp_path):
    (tmp_path / ".env").write_text(f"PAGED_PORT={server.port}\nPAGED_API_KEY=sesame\n")

    def start(*flags, stdin=subprocess.PIPE, proxy=None):
        command = [sys.executable, "-m", "paged", "chat", *flags]
        command += [] if "--temperature" in flags else ["--temperature", "0"]
        pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits "ignore"
        env = {"PYTHONUTF8": "1", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        env["http_proxy"] = proxy or f"http://127.0.0.1:{free_port()}"  # loopback must bypass it
        return subprocess.Popen(command, cwd=tmp_path, env=env, encoding="utf-8", preexec_fn=heed_ctrl_c, **pipes)

    return start


def test_piped_input_gives_only_the_reply(chat):
    reply, notes = chat("--max-tokens", "9", "--system", "Be brief. ").communicate("Größe?\nWhy?\n")
    assert reply == expected_text("Be brief. Größe?\nWhy?", 9) + "\n"
    assert notes.startswith("9 tokens")


def test_a_conversation_remembers_until_cleared_and_outlives_an_error(chat):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"one\n" + b"x" * 950 + b"\ntwo\n/clear\ntwo\n\x04")
    process = chat("--max-tokens", "6", stdin=terminal)
    replies, notes = process.communicate()
    first = expected_text("one", 6)
    assert replies.replace(">", "").split() == [first, expected_text(f"one{first}two", 6), expected_text("two", 6)]
    assert "prompt is too long" in notes and process.returncode == 0


def test_ctrl_c_stops_the_reply_but_not_the_chat(chat, server):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"go on and on\n")
    process = chat(stdin=terminal)
    process.stdout.read(10)
    process.send_signal(signal.SIGINT)
    server.wait_idle()
    assert process.poll() is None and 'outcome="cancelled"} 1' in server.get("/metrics").text
    os.write(keyboard, b"\x04")
    assert "stopped" in process.communicate()[1] and process.returncode == 0


def test_a_mistake_is_one_line_with_a_remedy(chat):
    for flags, text, remedy in [
        (["--url", f"127.0.0.1:{free_port()}"], b"", "paged serve"),
        (["--api-key", "no"], b"", "PAGED_API_KEY"),
        (["--temperature", "-1"], b"Hi", "temperature"),
        ([], "café".encode("cp1252"), "as UTF-8"),
    ]:
        process = chat(*flags)
        process.stdin.buffer.write(text)
        [line] = process.communicate()[1].splitlines()
        assert remedy in line and process.returncode == 1


def test_a_reader_that_leaves_ends_it_quietly(chat):
    process = chat()
    process.stdout.close()
    assert process.communicate("Hi")[1] == ""


def reciting(text, end="data: [DONE]\n\n"):
    """Returns a server whose every reply is this text, in one chunk."""
    models = json.dumps({"data": [{"id": "reciter"}]})
    chunk = json.dumps({"choices": [{"delta": {"content": text}}]}, ensure_ascii=False)
    stream = f": waiting\n\ndata: {chunk}\n\n{end}"
    return serving(lambda url: (200, {}, models if url.path == "/v1/models" else stream))


def test_a_reply_arrives_whole_but_cannot_drive_the_terminal(chat):
    with reciting("a\x1b[2J\r\x9bb\n\tgröße\u2028c") as url:
        assert chat("--url", url).communicate("Hi")[0] == "a[2Jb\n\tgröße\u2028c\n"


@pytest.mark.parametrize(
    ("end", "cause"), [("", "closed the connection"), ('data: {"error": {"message": "it broke"}}\n\n', "it broke")]
)
def test_a_reply_that_is_cut_off_is_an_error(chat, end, cause):
    with reciting("a", end) as url:
        process = chat("--url", url)
        reply, notes = process.communicate("Hi")
    assert reply == "a\n" and cause in notes and process.returncode == 1


def test_another_host_is_reached_through_the_proxy(chat):
    with reciting("by proxy") as proxy:
        assert chat("--url", f"127.0.0.2:{free_port()}", proxy=proxy).communicate("Hi")[0] == "by proxy\n"
