"""The real SDKs, pointed at a live server, and what the tests send with them."""

import json

import anthropic
import httpx
import openai
from typesafe_sdk import TypeSafeClient

KEY = "test-key"
CAPITAL = "What is the capital of France?"
POINT = {
    "type": "object",
    "properties": {"x": {"enum": [*range(10)]}},
    "required": ["x"],
    "additionalProperties": False,
}
PING = {"name": "ping", "description": "Ping.", "parameters": {"type": "object", "properties": {}}}
MOVE = {
    "name": "move",
    "description": "Move.",
    "parameters": {"type": "object", "properties": {"to": POINT}, "required": ["to"]},
}


class Clients:
    def __init__(self, server):
        self.server, url = server, server.url
        self.http = httpx.Client(base_url=url, headers={"x-api-key": KEY}, timeout=120)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0)
        self.typesafe = TypeSafeClient(base_url=url, api_key=KEY, timeout=120)

    def post(self, path, /, **body):
        return self.http.post(path, json=body)


def say(content):
    return [{"role": "user", "content": content}]


def events(reply):
    assert reply.headers["content-type"].startswith("text/event-stream"), reply.text
    lines = [line.removeprefix("data: ") for line in reply.text.split("\n") if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]
