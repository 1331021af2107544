"""Each family's tokenizer and dialect with the worker's real matchers, and the schemas that grammar tests share."""

from paged_frontend.chat.form import Chat, OutputFormat, Tool
from paged_frontend.chat.formats import (
    CHANNELS,
    DEEPSEEK,
    DEEPSEEK_FENCED,
    GEMMA,
    GEMMA_THINK,
    GLM,
    GRANITE,
    GRANITE_THINK,
    HARMONY,
    HERMES,
    HY3,
    HY3_THINK,
    KIMI,
    LLAMA,
    MINIMAX,
    MISTRAL,
    MISTRAL_ARGS,
    MISTRAL_THINK,
    PHI,
    PLAIN,
    QWEN_XML,
    THINK,
)
from paged_frontend.chat.grammars.reply import chat_grammar
from paged_frontend.chat.parsing.detokenizer import Detokenizer
from paged_frontend.chat.prompting.prompt import Prompt
from paged_frontend.generations.reply import Reply, Syntax
from paged_frontend.jobs.maker import calling_for
from paged_worker.grammar import Grammars
from tests.frontend.families import Model, blocks_of
from tests.frontend.folders import tokenizer_folder

EOS = 1
POINT = {"type": "object", "properties": {"x": {"type": "integer", "minimum": 0, "maximum": 9}}, "required": ["x"]}
TOOLS = [Tool.of("ping", None, None, True), Tool.of("move", None, POINT, True)]
FREE, REQUIRED = Chat([], TOOLS), Chat([], TOOLS, tool_choice="required")
ANSWER = OutputFormat("json", POINT | {"additionalProperties": False}, "response_format")
SHORT = {"type": "string", "maxLength": 3}
ORDER = {
    "type": "object",
    "properties": {
        "name": SHORT | {"minLength": 1},
        "size": {"enum": ["1", "big", None]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "note": {"anyOf": [SHORT, {"type": "null"}]},
        "either": {"anyOf": [SHORT, {"type": "integer", "minimum": 10, "maximum": 12}]},
        "Rush": {"type": "boolean"},
        "to, or: from": {"$ref": "#/$defs/stop"},
        "tags": {"type": "array", "items": SHORT, "minItems": 1, "maxItems": 2},
    },
    "required": ["name", "code"],
    "$defs": {"stop": ANSWER.value | {"properties": POINT["properties"] | {"next": {"$ref": "#/$defs/stop"}}}},
}
FAMILIES = {  # the tokenizer, and so which tags are single tokens; the calls; the thoughts
    "qwen": ("qwen", HERMES, THINK),
    "hermes": ("llama3", HERMES, THINK),
    "qwen_xml": ("qwen_xml", QWEN_XML, THINK),
    "llama3": ("llama3", LLAMA, THINK),
    "mistral": ("mistral", MISTRAL, THINK),
    "ministral": ("ministral", MISTRAL_ARGS, MISTRAL_THINK),
    "granite": ("granite", GRANITE, GRANITE_THINK),
    "phi": ("phi", PHI, THINK),
    "gemma": ("gemma", GEMMA, GEMMA_THINK),
    "glm": ("glm", GLM, THINK),
    "glm_spelt_out": ("llama3", GLM, THINK),
    "hy3": ("hy3", HY3, HY3_THINK),
    "minimax": ("minimax", MINIMAX, THINK),
    "deepseek": ("deepseek", DEEPSEEK, THINK),
    "deepseek_fenced": ("deepseek_fenced", DEEPSEEK_FENCED, THINK),
    "kimi": ("kimi", KIMI, THINK),
    "harmony": ("harmony", HARMONY, CHANNELS),
    "llama2": ("llama2", PLAIN, THINK),
}


class Family(Model):
    def __init__(self, folder, style, dialect, thinking):
        super().__init__(style, tokenizer_folder(folder, style))
        self.dialect, self.thinking = dialect, thinking
        self.header = thinking.answer_begin if thinking.channels else ""
        self.grammars = Grammars(folder, self.tokenizer.vocab_size + 7, [EOS])

    def grammar(self, chat, place="start"):
        return chat_grammar(chat, Prompt("", self.dialect, self.thinking, place, continues=False), self.tokenizer)

    def allows(self, chat, text, place="start"):
        constraint = self.grammars.compile(self.grammar(chat, place)).result()
        for token in [*self.written(text), EOS]:
            if token not in allowed(constraint):
                return False
            done = constraint.advance(token)
        return done

    def read(self, chat, tokens, enforced=True):
        """As the server does under a grammar."""
        decoding = Prompt("", self.dialect, self.thinking, "start", False).decoding(self.tokenizer, calls=True)
        calling = calling_for(chat, self.dialect, enforced)
        reply = Reply(Syntax(calling, self.thinking))
        reply.feed(Detokenizer(self.tokenizer, decoding=decoding).feed(tokens), last=True)
        return blocks_of(reply)


def allowed(constraint):
    bits = int.from_bytes(constraint.mask(), "little")
    return [token for token in range(bits.bit_length()) if bits >> token & 1]


def requiring(schema, strict=True):
    return Chat([], [Tool.of("f", None, schema, strict)], tool_choice="required")
