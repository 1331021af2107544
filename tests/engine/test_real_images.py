"""SmolVLM-256M with its real weights, against Transformers and its own processor."""

from pathlib import Path

import PIL.Image
import pytest
import torch
from transformers import AutoProcessor

from paged_inference_engine import Image, Request, Sampling
from tests.checkpoints import SMOL_VLM, download
from tests.engine.driving import oracle, values
from tests.engine.seeing import pixels_of

PAGE = Path(__file__).parents[2] / "docs" / "page.png"


@pytest.mark.slow
def test_a_screenshot_gets_transformers_text(gpu_only, load, device):
    """On a CPU, tests/system/test_images.py compares this model through a server."""
    folder = download(SMOL_VLM)
    processor = AutoProcessor.from_pretrained(folder)
    picture = PIL.Image.open(PAGE).convert("RGB")
    picture = picture.crop((0, 0, picture.width, picture.width // 2))
    content = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=text, images=[picture], return_tensors="pt").to(device)
    tokens = inputs["input_ids"][0].tolist()
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = oracle(folder).to(device).generate(**inputs, max_new_tokens=12, **options)
    reply = expected.sequences[0, len(tokens) :].tolist()
    logprobs = torch.cat(expected.logits).log_softmax(1).amax(1).cpu()
    images = (Image(pixels_of(picture, processor.image_processor), start=0, end=len(tokens)),)

    engine = load(folder)
    engine.add(Request("greedy", tokens, Sampling(temperature=0, max_tokens=12, logprobs=0), images=images))
    update = engine.run_until_done()["greedy"]
    assert update.tokens == reply
    torch.testing.assert_close(values(update), logprobs, atol=2e-3, rtol=0)

    engine = load(folder, dtype="bfloat16", warmup=True)
    engine.add(Request("scored", tokens + reply, Sampling(max_tokens=0), score_from=len(tokens), images=images))
    torch.testing.assert_close(values(engine.run_until_done()["scored"]), logprobs, atol=0.3, rtol=0)
