"""Tokenizer folders in the style of each model family, small enough to build on the spot."""

import json
import shutil
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TEMPLATES = Path(__file__).parent / "templates"
CORPUS = ['The sky is very blue . a red fox {"name": "move", "arguments": {"to": {"x": 3}}} parameters ping'] * 4
CHATML = ["<|im_start|>", "<|im_end|>"], ["<tool_call>", "</tool_call>", "<think>", "</think>"]
PAIR_TAGS = [f"<{slash}{name}>" for name in ("think", "tool_call", "arg_key", "arg_value") for slash in ("", "/")]
HY3_TAGS = [tag.replace(">", ":opensource>") for tag in [*PAIR_TAGS, "<tool_calls>", "</tool_calls>", "<tool_sep>"]]
DEEPSEEK_TAGS = [f"<｜tool▁{name}▁{edge}｜>" for name in ("calls", "call", "output") for edge in ("begin", "end")]
DEEPSEEK = (
    ["<｜begin｜>", "<｜end｜>", "<｜User｜>", "<｜Assistant｜>"],
    [*DEEPSEEK_TAGS, "<｜tool▁sep｜>", "<think>", "</think>"],
)
KIMI_TAGS = [f"<|tool_{name}_{edge}|>" for name in ("calls_section", "call") for edge in ("begin", "end")]
STYLES = {  # special tokens (BOS and EOS first), then added tokens that are not special. Each has a template
    "llama2": (["<s>", "</s>"], []),
    "llama3": (["<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"], []),
    "qwen": CHATML,
    "qwen_xml": CHATML,
    "distill": (["<|begin|>", "<|finish|>", "<|User|>", "<|Assistant|>"], ["<think>", "</think>"]),
    "mistral": (["<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]"], []),
    "ministral": (["<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"], []),
    "granite": (["<|start_of_role|>", "<|end_of_text|>", "<|end_of_role|>", "<|tool_call|>"], []),
    "phi": (["<|system|>", "<|end|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|/tool|>"], ["<|tool_call|>"]),
    "gemma": (
        ["<bos>", "<turn|>", "<|turn>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'],
        [],
    ),
    "glm": (["<sop>", "<|user|>", "<|system|>", "<|assistant|>", "<|observation|>"], PAIR_TAGS),
    "hy3": (["<|begin|>", "<|finish|>", "<|User|>", "<|Assistant|>"], HY3_TAGS),
    "minimax": (
        ["<|begin|>", "<|finish|>", "<|turn|>"],
        ["<think>", "</think>", "<minimax:tool_call>", "</minimax:tool_call>"],
    ),
    "deepseek": DEEPSEEK,
    "deepseek_fenced": DEEPSEEK,
    "kimi": (
        ["[BOS]", "<|im_end|>", "<|im_system|>", "<|im_user|>", "<|im_assistant|>", "<|im_middle|>"],
        [*KIMI_TAGS, "<|tool_call_argument_begin|>", "<think>", "</think>"],
    ),
    "muse": (["<|begin|>", "<|eot|>", "<|start|>", "<|message|>", "<|eom|>"], []),
    "harmony": (["<|start|>", "<|return|>", "<|end|>", "<|call|>", "<|channel|>", "<|message|>", "<|constrain|>"], []),
}
SENTENCEPIECE = "llama2", "mistral"  # with byte fallback. The others are byte-level


def tokenizer_folder(folder, style):
    """Only Qwen's adds no BOS."""
    special, added = STYLES[style]
    if style in SENTENCEPIECE:
        tokenizer = _sentencepiece(special)
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
        tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_tokens(added)
    if style != "qwen":
        tokenizer.post_processor = processors.TemplateProcessing(f"{special[0]} $A", special_tokens=[(special[0], 0)])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": special[0], "eos_token": special[1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    shutil.copy(TEMPLATES / f"{style}.jinja", folder / "chat_template.jinja")
    return folder


def _sentencepiece(special):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    spec = json.loads(tokenizer.to_str())
    vocab = spec["model"]["vocab"]
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    spec["model"]["byte_fallback"] = True
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
