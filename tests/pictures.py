"""Image files, the parts that carry them in each API, and a tiny whole model that reads them."""

import base64
import io
import json

import numpy as np
import PIL.Image
from tokenizers import Tokenizer

from tests.checkpoints import IMAGE_PROCESSOR, IMAGE_TOKEN, tiny_checkpoint
from tests.servers import byte_model

# Like Idefics3's own, it writes nothing for a content that is a string.
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}"
    "{% endfor %}<end_of_utterance>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
SPECIAL_TOKENS = {IMAGE_TOKEN: "<image>", 298: "<fake_token_around_image>", 297: "<end_of_utterance>"}


def noise(width, height, seed=0):
    """The noise is coarse, so that shrinking leaves much of it."""
    coarse = np.random.default_rng(seed).integers(256, size=(5, 5, 3), dtype=np.uint8)
    return PIL.Image.fromarray(coarse).resize((width, height), PIL.Image.Resampling.NEAREST)


def saved(picture, format="PNG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def text_part(text):
    return {"type": "text", "text": text}


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def chat_part(file):
    return url_part(data_url(file))


def responses_part(file):
    return {"type": "input_image", "image_url": data_url(file), "detail": "auto"}


def anthropic_part(file):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    return {"type": "image", "source": source}


def user(*parts):
    return {"role": "user", "content": [text_part(part) if isinstance(part, str) else part for part in parts]}


def add_special_tokens(folder, spellings):
    """Gives some ids of a `byte_model` these spellings, as special tokens."""
    text = (folder / "tokenizer.json").read_text()
    for id, token in spellings.items():
        text = text.replace(f'"w{id}"', f'"{token}"')
    tokenizer = Tokenizer.from_str(text)
    tokenizer.add_special_tokens(list(spellings.values()))
    tokenizer.save(str(folder / "tokenizer.json"))


def seeing_model(folder):
    """Its tokens are bytes and the three special ones, and its chat template is in chat_template.json."""
    byte_model(tiny_checkpoint(folder, "idefics3", max_position_embeddings=4096))
    add_special_tokens(folder, SPECIAL_TOKENS)
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder


def by_transformers(folder, messages, pictures, max_tokens):
    """Returns the prompt's tokens and the greedy reply's, for that model."""
    from transformers import (
        AutoModelForImageTextToText,
        Idefics3ImageProcessorPil,
        Idefics3Processor,
        PreTrainedTokenizerFast,
    )

    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    images = Idefics3ImageProcessorPil(**IMAGE_PROCESSOR)
    processor = Idefics3Processor(images, tokenizer, image_seq_len=9, chat_template=TEMPLATE)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[pictures], return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(folder)
    whole = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False, eos_token_id=None)[0].tolist()
    return whole[:-max_tokens], whole[-max_tokens:]
