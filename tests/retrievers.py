"""Tiny models that embed or score, made and saved by sentence-transformers, and the real ones that tests download."""

import json
import string

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.servers import byte_model

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"vocab_size": 310, "max_position_embeddings": 514, "initializer_range": 0.2}
SPECIALS = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "unk_token": "<unk>"}
FRAMES = {  # around one text, and around two
    "bert": ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1"),
    "xlm-roberta": ("<s> $A </s>", "<s> $A </s> </s> $B </s>"),
    "qwen3": ("$A", "$A $B:1"),
}


def fake_model(folder, *steps, **config):
    """For the fake engine, whose values have four numbers. With no `steps`, `config` must say what it is for."""
    byte_model(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "hidden_size": 4} | config))
    modules = [("Transformer", ""), *((step, f"{i}_{step}") for i, step in enumerate(steps, 1))]
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules]
    (folder / "modules.json").write_text(json.dumps(listed))
    for _, path in modules[1:]:
        (folder / path).mkdir()
        (folder / path / "config.json").write_text("{}")
    return folder


def transformer(folder, model_type, auto="AutoModel", ending=None, **config):
    """Random weights, and a tokenizer of single letters whose file asks for padding and truncation, as many do."""
    import torch
    import transformers

    letters = string.ascii_letters + string.digits + string.punctuation + " \n"
    vocabulary = {token: id for id, token in enumerate([*SPECIALS.values(), *letters, "yes", "no", " t"])}
    vocabulary["ye"] = len(vocabulary)
    rust = Tokenizer(models.BPE(vocabulary, [("y", "e"), ("ye", "s"), ("n", "o"), (" ", "t")], unk_token="<unk>"))
    rust.normalizer, rust.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Split(" ", "merged_with_next")
    single, pair = FRAMES[model_type]
    rust.post_processor = processors.TemplateProcessing(ending or single, pair, [("<s>", 0), ("</s>", 2)])
    rust.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    rust.enable_truncation(8)
    rust.enable_padding(length=8, pad_id=1)
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (model_type == "bert")]
    tokenizer = transformers.TokenizersBackend(tokenizer_object=rust, model_input_names=inputs, **SPECIALS)
    tokenizer.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(rust.to_str())
    own = {"num_key_value_heads": 1, "head_dim": 32} if model_type == "qwen3" else {}
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(model_type, pad_token_id=1, **SIZES | own | config)
    getattr(transformers, auto).from_config(settings).save_pretrained(folder)
    if model_type == "xlm-roberta":  # or Transformers would put its own tokenizer in the place of this one
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "TokenizersBackend"}))
    return folder


def embedder(folder, model_type, pooling, *more, ending=None, longest=64, include_prompt=True, **options):
    """Returns the model as sentence-transformers loads it again."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    first = Transformer(str(transformer(folder / "plain", model_type, ending=ending)), max_seq_length=longest)
    steps = [first, Pooling(SIZES["hidden_size"], pooling, include_prompt=include_prompt), *more]
    SentenceTransformer(modules=steps, device="cpu", **options).save(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder), device="cpu")


def lora(folder, base, seed, auto="AutoModelForCausalLM", **options):
    """Saves a random adapter for the model in `base`, and returns the two merged."""
    import peft
    import torch
    import transformers

    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options)
    adapted = peft.get_peft_model(getattr(transformers, auto).from_pretrained(base, dtype=torch.float32), config)
    adapted.save_pretrained(folder)
    return adapted.merge_and_unload().eval()
