"""A model's folder, with the way from a request to its prompt."""

import json
from functools import cached_property

from paged_common.text.tokenizer import Tokenizer
from paged_frontend.chat.prompting.prompt import Prompter
from paged_frontend.jobs.maker import JobMaker
from paged_frontend.routes.openai.chat import ChatRequest


class Model:
    def __init__(self, style, folder):
        self.style, self.folder = style, folder
        self.tokenizer = Tokenizer(folder)
        self.prompter = Prompter.load(folder, self.tokenizer)

    def prompt(self, *messages, **fields):
        return self.prompter.prompt(ChatRequest.model_validate({"messages": messages, **fields}).chat())

    def text(self, *messages, **fields):
        return self.prompt(*messages, **fields).text

    def tokens(self, *messages, **fields):
        return self.encoded(ChatRequest.model_validate({"messages": messages, **fields}).chat())

    def encoded(self, chat):
        return JobMaker(self.tokenizer, self.prompter, settle=None, limits=None).encode_chat(chat, most=2**20)

    def written(self, text):
        """As tokens that follow others, so with no space put in front."""
        return self.tokenizer.encode("\n" + text)[len(self.tokenizer.encode("\n")) :]

    def reference(self, *messages, **options):
        options = {"add_generation_prompt": True} | options
        return self._transformers.apply_chat_template(list(messages), **options)["input_ids"]

    @cached_property
    def _transformers(self):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.folder)


def blocks_of(reply):
    """Each block's kind and text, or for a call its tool and arguments."""
    return [(b.name, json.loads(b.text)) if b.kind == "call" else (b.kind, b.text) for b in reply.blocks]
