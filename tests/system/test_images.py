"""Images through whole servers, with a tiny random model whose every reply depends on all the pixels."""

import base64
import json
import os
import signal
import subprocess
import sys
from textwrap import fill

import pytest
from anthropic import Anthropic
from openai import OpenAI

from paged.commands import parse_settings
from tests.checkpoints import IMAGE_TOKEN, SMOL_VLM, download
from tests.pictures import (
    anthropic_part,
    by_transformers,
    chat_part,
    noise,
    responses_part,
    saved,
    seeing_model,
    text_part,
    url_part,
    user,
)
from tests.servers import HTTP, bearer, serve

CHAT = "/v1/chat/completions"
WIDE, SQUARE = noise(90, 30, seed=1), noise(40, 41, seed=2)
WIDE_FILE, SQUARE_FILE = saved(WIDE), saved(SQUARE)
FLAGS = "--served-model-name", "seer", "--dtype", "float32", "--num-blocks", 512, "--max-num-batched-tokens", 32
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeing_model(tmp_path_factory.mktemp("seer"))


@pytest.fixture(scope="module")
def server(folder):
    limits = "--limit-mm-per-prompt", '{"image": 3, "video": 0}', "--max-queued-image-bytes", 100_000
    with serve(folder, *FLAGS, *limits, "--allowed-local-media-path", folder) as server:
        yield server


def chat(server, *messages, **fields):
    reply = server.post(CHAT, messages=messages, **{"max_tokens": 12, "return_token_ids": True} | GREEDY | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def tokens_of(reply):
    return reply["choices"][0]["token_ids"]


def refusal(server, *messages, status=400, **fields):
    reply = server.post(CHAT, messages=messages, max_tokens=1, **fields)
    assert reply.status_code == status, reply.text
    return reply.json()["error"]


def test_every_api_gives_transformers_tokens_and_counts(server, folder):
    def question(part):
        return user("Compare ", part(WIDE_FILE), " with ", part(SQUARE_FILE))

    prompt, expected = by_transformers(folder, [question(lambda _: {"type": "image"})], [WIDE, SQUARE], 12)
    reply = chat(server, question(chat_part), n=3)
    assert reply["prompt_token_ids"] == prompt and reply["usage"]["prompt_tokens"] == len(prompt)
    assert [choice["token_ids"] for choice in reply["choices"]] == [expected] * 3
    text = reply["choices"][0]["message"]["content"]
    assert server.post("/tokenize", messages=[question(chat_part)]).json()["tokens"] == prompt

    openai = OpenAI(base_url=f"{server.url}/v1", api_key="none")
    response = openai.responses.create(
        model="seer", input=[question(responses_part)], max_output_tokens=12, extra_body=GREEDY
    )
    assert (response.output_text, response.usage.input_tokens) == (text, len(prompt))

    messages = Anthropic(base_url=server.url, api_key="none").messages
    asked = {"model": "seer", "messages": [question(anthropic_part)]}
    assert messages.create(**asked, max_tokens=12, extra_body=GREEDY).content[0].text == text
    assert messages.count_tokens(**asked).input_tokens == len(prompt)
    assert server.get("/v1/models").json()["data"][0]["input_modalities"] == ["text", "image"]


def test_an_image_in_a_tools_result_reaches_the_model(server):
    def by_chat(file):
        call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "1", "content": [text_part("Here: "), chat_part(file)]}
        reply = chat(server, user("Look."), {"role": "assistant", "tool_calls": [call]}, result)
        assert reply["prompt_token_ids"].count(IMAGE_TOKEN) == 45
        return reply["choices"][0]["message"]["content"]

    def by_responses(file):
        call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "1", "output": [text_part("Here: "), responses_part(file)]}
        reply = server.post("/v1/responses", input=[user("Look."), call, result], max_output_tokens=12, **GREEDY)
        return reply.json()["output"][0]["content"][0]["text"]

    def by_messages(file):
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [text_part("Here: "), anthropic_part(file)]}
        reply = server.post("/v1/messages", messages=[user("Look."), call, user(result)], max_tokens=12, **GREEDY)
        return reply.json()["content"][0]["text"]

    other_file = saved(noise(40, 41, seed=3))
    assert by_chat(SQUARE_FILE) == by_responses(SQUARE_FILE) == by_messages(SQUARE_FILE) != by_chat(other_file)


def test_the_cache_knows_an_image_by_its_pixels_however_it_is_sent(server, folder):
    def ask(part):
        reply = chat(server, user(part, "What is in this picture, please?"), cache_salt="spellings")
        return tokens_of(reply), reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    tokens, cached = ask(chat_part(SQUARE_FILE))
    assert cached == 0
    (folder / "square.webp").write_bytes(saved(SQUARE, "WEBP", lossless=True))
    in_lines = fill(base64.urlsafe_b64encode(SQUARE_FILE).decode().rstrip("="), 76, break_on_hyphens=False)
    for url in (folder / "square.webp").as_uri(), f"data:image/jpeg;base64,{in_lines}":
        again, cached = ask(url_part(url))
        assert again == tokens and cached > 100
    other, cached = ask(chat_part(saved(noise(40, 41, seed=4))))
    assert other != tokens and cached <= 16


def test_a_typed_placeholder_stays_text_whoever_typed_it(server):
    call = {"id": "1", "type": "function", "function": {"name": "write", "arguments": '{"code": "<image>"}'}}
    reply = chat(
        server,
        {"role": "system", "content": "<image>"},
        user("<image>"),
        {"role": "assistant", "content": "<image>", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "<image>"},
        user("<image>", chat_part(WIDE_FILE), "<image>"),
    )
    prompt = reply["prompt_token_ids"]
    assert prompt.count(IMAGE_TOKEN) == 27
    assert bytes(token for token in prompt if token < 256).count(b"<image>") == 7


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_image_gets_400_with_its_place_before_any_stream_starts(server, stream):
    for part, problem in (
        (chat_part(SQUARE_FILE[:-60]), "damaged or cut short"),
        (chat_part(b"%PDF-1.4"), "not a JPEG, PNG, WebP or GIF"),
        (url_part("data:image/png;base64,A@AA"), "not valid base64"),
        (url_part(f"{server.url}/static/style.css"), "not in --allowed-media-domains"),
        ({"type": "image_url"}, "needs a URL in image_url"),
        ({"type": "input_image", "file_id": "file-1"}, "file_id is not supported"),
        (anthropic_part(WIDE_FILE) | {"transformations": {"oversized_image": "error"}}, "at only 52 x 26 pixels"),
    ):
        error = refusal(server, user("Hi"), user(chat_part(WIDE_FILE), "and", part), stream=stream)
        assert error["message"].startswith("Could not process image at messages.1.content.2: ")
        assert problem in error["message"] and error["param"] == "messages.1.content.2"
    server.wait_idle()


def test_what_cannot_be_served_is_refused_by_name(server):
    image = chat_part(WIDE_FILE)
    assert "--limit-mm-per-prompt allows 3" in refusal(server, user(*[image] * 4))["message"]
    assert refusal(server, user(image), mm_processor_kwargs={"size": {}})["param"] == "mm_processor_kwargs"
    assert refusal(server, user(image, "a" * 4090))["code"] == "context_length_exceeded"
    assert "would cut an image" in refusal(server, user(image, "Hi"), truncate_prompt_tokens=20)["message"]
    assert "Video is not supported" in refusal(server, user({"type": "video_url"}))["message"]
    assert "Audio is not supported" in refusal(server, user({"type": "input_audio"}))["message"]
    thought = {"type": "reasoning", "content": [responses_part(WIDE_FILE)]}
    reply = server.post("/v1/responses", input=[user("Hi"), thought, user("Well?")])
    assert reply.status_code == 400 and "input.1.content.0" in reply.text

    truncated = chat(server, user("a" * 50, image), truncate_prompt_tokens=100)["prompt_token_ids"]
    assert (len(truncated), truncated.count(IMAGE_TOKEN)) == (100, 27)


@pytest.mark.parametrize(("side", "text_tokens"), [("left", len("user:")), ("right", 1 + len("assistant:"))])
def test_truncation_may_cut_up_to_an_images_markers_and_no_further(server, side, text_tokens):
    question = user(chat_part(WIDE_FILE))
    least = server.post("/tokenize", messages=[question]).json()["count"] - text_tokens
    assert chat(server, question, truncate_prompt_tokens=least, truncation_side=side)["usage"]["prompt_tokens"] == least
    error = refusal(server, question, truncate_prompt_tokens=least - 1, truncation_side=side)
    assert "would cut an image" in error["message"]


def test_open_requests_hold_a_bounded_size_of_images(server):
    large = user(chat_part(saved(noise(200, 200), compress_level=0)))  # It is above the limit even by itself.
    body = {"messages": [large], "stream": True, "max_tokens": 3000, "n": 8} | GREEDY
    with HTTP.stream("POST", server.url + CHAT, json=body) as stream:
        assert stream.status_code == 200
        assert "--max-queued-image-bytes" in refusal(server, user(chat_part(WIDE_FILE)), status=429)["message"]
        chat(server, user("Text is still served."))
    server.wait_idle()
    chat(server, large)


@pytest.mark.slow
def test_one_tenants_images_do_not_lock_another_out(folder, tmp_path):
    tenants = tmp_path / "tenants.yaml"
    tenants.write_text("[{name: busy, keys: [busy-key]}, {name: quiet, keys: [quiet-key]}]")
    question = {"messages": [user(chat_part(WIDE_FILE))], "max_tokens": 1}
    long_reply = question | GREEDY | {"stream": True, "max_tokens": 3000, "n": 2}
    with (
        serve(folder, *FLAGS, "--tenants", tenants, "--max-queued-image-bytes", 1) as server,
        HTTP.stream("POST", server.url + CHAT, json=long_reply, headers=bearer("busy-key")) as stream,
    ):
        assert stream.status_code == 200
        assert server.post(CHAT, key="quiet-key", **question).status_code == 200
        assert server.post(CHAT, key="busy-key", **question).status_code == 429


@pytest.mark.slow
def test_a_stream_with_images_resumes_after_its_worker_is_killed(server):
    question = user(chat_part(WIDE_FILE), "and", chat_part(SQUARE_FILE))
    expected = tokens_of(chat(server, question, max_tokens=1000))
    [worker] = server.ready_workers()
    body = {"messages": [question], "stream": True, "max_tokens": 1000, "return_token_ids": True} | GREEDY
    tokens = []
    with HTTP.stream("POST", server.url + CHAT, json=body) as stream:
        for line in stream.iter_lines():
            gained = json.loads(line[5:])["choices"][0].get("token_ids", []) if line.startswith("data: {") else []
            if gained and not tokens:
                os.kill(worker["pid"], signal.SIGKILL)
            tokens += gained
    assert tokens == expected
    assert server.series("paged_resumes_total") == [1]


def test_paged_chat_sends_an_image(server, tmp_path):
    (tmp_path / "square.png").write_bytes(SQUARE_FILE)
    command = [sys.executable, "-m", "paged", "chat", "--url", server.url, "--temperature", "0", "--max-tokens", "12"]
    before = sum(server.series("paged_prompt_tokens_total"))
    subprocess.run([*command, "--image", tmp_path / "square.png"], input=b"What?", capture_output=True, check=True)
    expected = server.post("/tokenize", messages=[user(chat_part(SQUARE_FILE), "What?")]).json()["count"]
    server.wait_for(lambda: sum(server.series("paged_prompt_tokens_total")) == before + expected, 10)
    missing = subprocess.run([*command, "--image", tmp_path / "none.png"], input=b"What?", capture_output=True)
    assert missing.returncode and b"cannot read the image" in missing.stderr


def test_llm_takes_the_apis_parts_and_pillows_images(server, folder, tmp_path):
    from paged import LLM
    from paged_inference_engine import RequestError

    expected = tokens_of(chat(server, user(chat_part(SQUARE_FILE), "What?")))
    path = tmp_path / "square.png"
    path.write_bytes(SQUARE_FILE)
    parts = [chat_part(SQUARE_FILE), anthropic_part(SQUARE_FILE), {"type": "image_pil", "image_pil": SQUARE}]
    parts += [{"type": "image", "image": given} for given in (SQUARE, SQUARE_FILE, path)]
    with LLM(folder, dtype="float32", num_blocks=128, warmup=False) as llm:
        results = llm.generate([[user(part, "What?")] for part in parts], max_tokens=12, **GREEDY)
        assert [result.choices[0].tokens for result in results] == [expected] * len(parts)
        for given, problem in (path.as_uri(), "allowed-local-media-path"), (SQUARE_FILE[:-60], "cut short"):
            with pytest.raises(RequestError, match=f"messages.0.content.1: .*{problem}"):
                llm.chat([user("What?", {"type": "image", "image": given})])
    with LLM(folder, num_blocks=128, warmup=False, mm_processor_kwargs={"do_image_splitting": False}) as llm:
        [result] = llm.generate([user(parts[0])], max_tokens=1)
        assert result.prompt_tokens.count(IMAGE_TOKEN) == 9
    with LLM(folder, num_blocks=128, warmup=False, language_model_only=True) as llm:
        assert llm.generate("Hi", max_tokens=1)[0].usage.completion_tokens == 1
        with pytest.raises(RequestError, match=r"Images are not supported: .*--language-model-only"):
            llm.chat([user(parts[0])])


@pytest.mark.parametrize("command", ["serve", "frontend", "worker"])
def test_every_command_takes_vllms_flags_for_images(command):
    flags = ["--limit-mm-per-prompt", "image=4,video=0", "--language-model-only", "--allowed-local-media-path", ""]
    flags += ["--allowed-media-domains", "a.example", "b.example", "--mm-processor-kwargs.max_pixels", "5"]
    settings = parse_settings(command, ["model", *flags])
    assert (settings.most_images(), settings.language_model_only) == (4, True)
    assert settings.allowed_media_domains == ["a.example", "b.example"]
    assert settings.mm_processor_kwargs == {"max_pixels": 5}


@pytest.mark.slow
def test_routing_knows_an_image_by_its_content(folder):
    """All these prompts have the same tokens. Idle workers take turns, unless one has seen the image."""
    questions = [user(chat_part(saved(noise(40, 41, seed))), "What is in this picture?") for seed in range(4)]
    with serve(folder, *FLAGS, "--dp", 2).wait_ready(2) as server:
        for question in questions:
            chat(server, question)
        for question in reversed(questions):
            assert chat(server, question)["usage"]["prompt_tokens_details"]["cached_tokens"] > 100
        queried = server.series("paged_prefix_query_tokens_total")
        assert len(queried) == 2 and min(queried) > 0


@pytest.mark.slow
def test_run_batch_reads_images(server, folder, tmp_path):
    bodies = [
        {"messages": [user(chat_part(file))], "max_tokens": 12, "return_token_ids": True} | GREEDY
        for file in (WIDE_FILE, SQUARE_FILE[:-60], SQUARE_FILE)
    ]
    rows = [{"custom_id": str(n), "method": "POST", "url": CHAT, "body": body} for n, body in enumerate(bodies)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl"
    subprocess.run([sys.executable, "-m", "paged", "run-batch", "--model", folder, *map(str, (*FLAGS, *files))])
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    responses = {int(line["custom_id"]): line["response"] for line in lines}
    assert responses[1]["status_code"] == 400
    for n in 0, 2:
        assert tokens_of(responses[n]["body"]) == tokens_of(chat(server, *bodies[n]["messages"]))


@pytest.mark.slow
def test_real_smolvlm_gives_transformers_text_and_count_through_both_sdks():
    """The image is read in three tiles, to save time."""
    import PIL.Image
    import PIL.ImageDraw
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    picture = PIL.Image.new("RGB", (640, 300), "white")
    PIL.ImageDraw.Draw(picture).text((60, 90), "High tide", fill="red", font_size=110)
    question = "What does the text say?"
    sizes = {"size": {"longest_edge": 1024}}
    processor = AutoProcessor.from_pretrained(download(SMOL_VLM), **sizes)
    text = processor.apply_chat_template([user({"type": "image"}, question)], add_generation_prompt=True)
    inputs = processor(text=text, images=[picture], return_tensors="pt")
    count = inputs["input_ids"].shape[1]
    model = AutoModelForImageTextToText.from_pretrained(download(SMOL_VLM), dtype=torch.float32)
    whole = model.generate(
        **inputs, max_new_tokens=16, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    expected = processor.decode(whole.sequences[0, count:], skip_special_tokens=True)
    logprobs = torch.cat(whole.logits).log_softmax(1).amax(1).tolist()
    assert "high tide" in expected.lower()

    flags = "--dtype", "float32", "--num-blocks", 256, "--mm-processor-kwargs", json.dumps(sizes)
    with serve(SMOL_VLM, *flags) as server:
        asked = {"model": SMOL_VLM, "max_tokens": 16, "extra_body": {"temperature": 0}}
        completions = OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions
        reply = completions.create(messages=[user(chat_part(saved(picture)), question)], logprobs=True, **asked)
        assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (expected, count)
        assert [token.logprob for token in reply.choices[0].logprobs.content] == pytest.approx(logprobs, abs=2e-3)
        messages = Anthropic(base_url=server.url, api_key="none").messages
        message = messages.create(messages=[user(anthropic_part(saved(picture)), question)], **asked)
        assert message.content[0].text == expected
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count
        assert message.usage.input_tokens <= 16
