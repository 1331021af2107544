"""The way from a chat with images to a reply, for the families that read an image whole."""

import pytest
import torch
from tokenizers import Tokenizer

from paged import LLM
from paged_inference_engine import RequestError
from tests.checkpoints import IMAGE_TOKEN
from tests.engine.driving import oracle
from tests.pictures import add_special_tokens, chat_part, noise, saved, text_part, user
from tests.seers import SEERS, processed, seeing_forward
from tests.servers import byte_model

pytestmark = pytest.mark.slow

PICTURES = [noise(12, 8, 1), noise(8, 16, 2)]
# Like Mistral's own, it prints the list of a result's parts as it is. PLACEHOLDER stands for the family's.
TEMPLATE = """{% for message in messages %}({{ message.role }})
{%- for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}
{%- if message.content is string or message.role == 'tool' %}{{ message.content }}{% else %}
{%- for part in message.content %}{{ part.text if part.type == 'text' else 'PLACEHOLDER' }}{% endfor %}
{%- endif %}{% endfor %}{% if add_generation_prompt %}(assistant){% endif %}"""
QWEN = "<|vision_start|>{}<|vision_end|>"
# Each family has its image token and markers, what its template writes, and what that becomes for the two pictures.
SPELLINGS = {
    "qwen3_5": (
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
        QWEN.format("<|image_pad|>"),
        [QWEN.format("<|image_pad|>" * count) for count in (6, 8)],
    ),
    "gemma3": (
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "<start_of_image>",
        [f"\n\n<start_of_image>{'<image_soft_token>' * 25}<end_of_image>\n\n"] * 2,
    ),
    "gemma4_large": (
        ["<|image|>", "<|image>", "<image|>"],
        "<|image|>",
        [f"<|image>{'<|image|>' * count}<image|>" for count in (60, 55)],
    ),
    "mistral3": (
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "[IMG]",
        ["[IMG][IMG][IMG][IMG_BREAK][IMG][IMG][IMG][IMG_END]", "[IMG][IMG][IMG_BREAK]" * 3 + "[IMG][IMG][IMG_END]"],
    ),
}
GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}


def whole_model(folder, name):
    tokens, placeholder, _ = SPELLINGS[name]
    byte_model(SEERS[name].save(folder))
    add_special_tokens(folder, {IMAGE_TOKEN - index: token for index, token in enumerate(tokens)})
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("PLACEHOLDER", placeholder))
    return folder


def encode(folder, text):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def loaded(folder, **settings):
    return LLM(str(folder), device="cpu", dtype="float32", num_blocks=64, warmup=False, **settings)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_chat_gets_the_familys_prompt_and_transformers_reply(tmp_path, name):
    (image_token, *_), _, (first, second) = SPELLINGS[name]
    folder = whole_model(tmp_path, name)
    llm = loaded(folder)
    parts = [chat_part(saved(picture)) for picture in PICTURES]
    [result] = llm.generate([user("Is ", parts[0], " like ", parts[1])], **GREEDY)
    assert result.prompt_tokens == encode(folder, f"(user)Is {first} like {second}(assistant)")
    reply = result.choices[0].tokens
    whole = torch.tensor([result.prompt_tokens + reply])
    logits = seeing_forward(oracle(folder), whole, processed(folder, PICTURES)).logits
    assert logits[0, -5:-1].argmax(1).tolist() == reply

    [typed] = llm.generate([{"role": "system", "content": image_token}, user(parts[0], image_token)], **GREEDY)
    assert typed.prompt_tokens.count(IMAGE_TOKEN) == first.count(image_token)


def test_an_image_that_the_template_cannot_write_in_a_result_follows_it(tmp_path):
    folder = whole_model(tmp_path, "mistral3")
    llm = loaded(folder)
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": [text_part("Here: "), chat_part(saved(PICTURES[0]))]}
    [reply] = llm.generate([user("Look."), {"role": "assistant", "tool_calls": [call]}, result], **GREEDY)
    ending = encode(folder, f"(tool)Here: [image](user){SPELLINGS['mistral3'][2][0]}(assistant)")
    assert reply.prompt_tokens[-len(ending) :] == ending


def test_a_processors_setting_that_is_not_supported_costs_only_the_images(tmp_path, caplog):
    llm = loaded(whole_model(tmp_path, "gemma3"), mm_processor_kwargs={"do_pan_and_scan": True})
    assert "Images will be refused: do_pan_and_scan is not supported" in caplog.text
    assert llm.generate([user("Hello")], **GREEDY)[0].usage.completion_tokens == 4
    with pytest.raises(RequestError, match="served for text only"):
        llm.chat([user(chat_part(saved(PICTURES[0])))], **GREEDY)
