"""What each API's client sees when its worker dies."""

import json
import os
import signal

import anthropic
import jsonschema
import openai
import pytest

from tests.frontend.clients import Clients, say
from tests.frontend.scripted import scripted_checkpoint
from tests.servers import serve

DIGITS = {"type": "array", "items": {"enum": [*range(10)]}, "minItems": 500, "maxItems": 500}


def kill_worker(server):
    os.kill(server.ready_workers()[0]["pid"], signal.SIGKILL)


def test_structured_output_is_valid_after_a_resume(scripted):
    before, text = scripted.server.metrics()["resumes"], ""
    output = {"type": "json_schema", "json_schema": {"name": "digits", "schema": DIGITS}}
    for chunk in scripted.openai.chat.completions.create(
        model="scripted", messages=say("Go"), response_format=output, temperature=1, stream=True
    ):
        first, text = not text, text + (chunk.choices[0].delta.content or "")
        if first and text:
            kill_worker(scripted.server)
    jsonschema.validate(json.loads(text), DIGITS)
    assert chunk.choices[0].finish_reason == "stop" and scripted.server.metrics()["resumes"] == before + 1


@pytest.mark.slow
def test_every_sdk_raises_if_no_worker_returns(tmp_path):
    with serve(scripted_checkpoint(tmp_path), "--served-model-name", "m", "--resume-timeout", 0) as server:
        clients, forever = Clients(server), {"model": "m", "stream": True}
        streams = [
            clients.openai.chat.completions.create(**forever, messages=say("@loop")),
            clients.openai.responses.create(**forever, input="@loop"),
            clients.anthropic.messages.create(**forever, messages=say("@loop"), max_tokens=30_000),
        ]
        kill_worker(server)
        for stream in streams:
            with pytest.raises((openai.APIError, anthropic.APIError), match="no worker"):
                list(stream)
