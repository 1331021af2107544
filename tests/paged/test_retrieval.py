"""`LLM.embed` and `LLM.rerank`, whose code the server shares, on tiny models. sentence-transformers is the oracle."""

import json

import numpy as np
import pytest

from paged import LLM
from paged_inference_engine import SetupError
from tests.retrievers import embedder, lora, transformer

SETTINGS = {"device": "cpu", "dtype": "float32", "num_blocks": 256, "warmup": False}
QUERY = "Is it the Rain?"
TEXTS = ["the rain in Spain", "no", "yes, the Cats purr at the table", "a long tale " * 9]
PROMPTS = {"query": "ask: ", "document": "text: "}
PAIR_TEMPLATE = (
    '{% for m in messages if m.role in ("system", "query", "document") %}<|im_start|>{{ m.role }}: {{ m.content }}'
    "<|im_end|>{% endfor %}<|im_start|>answer:"
)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def scores(llm, query, documents, **options):
    return [each.score for each in sorted(llm.rerank(query, documents, **options), key=lambda each: each.index)]


def change(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@pytest.mark.parametrize(
    ("model_type", "pooling", "options"),
    [
        ("bert", "mean", {"include_prompt": False, "default_prompt_name": "document"}),
        ("xlm-roberta", "cls", {}),
        ("qwen3", "lasttoken", {"ending": "$A </s>"}),
    ],
)
def test_embeddings_follow_the_files(tmp_path, model_type, pooling, options):
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize

    steps = (Dense(64, 24), Normalize()) if model_type != "qwen3" else ()
    theirs = embedder(tmp_path, model_type, pooling, *steps, prompts=PROMPTS, **options)
    if model_type == "bert":
        change(tmp_path / "sentence_bert_config.json", do_lower_case=True)
        theirs = type(theirs)(str(tmp_path), device="cpu")
    llm, cut = LLM(tmp_path, **SETTINGS), {"truncate_prompt_tokens": -1}
    assert_close(llm.embed(TEXTS, **cut), theirs.encode(TEXTS))
    assert_close(llm.embed(QUERY, prompt_name="query"), theirs.encode_query(QUERY))
    assert_close(llm.embed(QUERY, instruction="own "), theirs.encode(QUERY, prompt="own "))
    shortened = theirs.encode(QUERY, truncate_dim=8, normalize_embeddings=bool(steps))
    assert_close(llm.embed(QUERY, dimensions=8), shortened)
    cosines = theirs.similarity(theirs.encode_query(QUERY), theirs.encode_document(TEXTS))[0]
    assert_close(scores(llm, QUERY, TEXTS, **cut), cosines)
    assert llm.embed([]) == []
    with pytest.raises(ValueError, match=r"texts\[3\]: prompt is too long: 1\d\d tokens, but the model takes 64"):
        llm.embed(TEXTS)
    with pytest.raises(ValueError, match="cannot generate: use embed or rerank"):
        llm.generate_text("Hello")


def test_roberta_refuses_its_padding_token_which_would_shift_every_later_position(tmp_path):
    embedder(tmp_path, "xlm-roberta", "cls")
    with pytest.raises(ValueError, match=r"texts\[1\]: the padding token <pad> .* remove it"):
        LLM(tmp_path, **SETTINGS).embed(["the rain", "the <pad> rain"])


def test_an_embedder_gets_the_end_token_that_only_its_settings_ask_for(tmp_path):
    """Transformers 5 drops `add_eos_token`, so the oracle is the same model with that token in tokenizer.json."""
    expected = embedder(tmp_path / "framed", "qwen3", "lasttoken", ending="$A </s>").encode(TEXTS)
    folder = tmp_path / "bare"
    assert np.abs(embedder(folder, "qwen3", "lasttoken").encode(TEXTS) - expected).max() > 0.01

    def ours(folder):
        return LLM(folder, **SETTINGS).embed(TEXTS, truncate_prompt_tokens=-1)

    for each in folder, tmp_path / "framed":
        change(each / "tokenizer_config.json", eos_token="</s>", add_eos_token=True)
        assert_close(ours(each), expected)
    change(folder / "tokenizer_config.json", add_eos_token=False, model_max_length=512)
    change(folder / "sentence_bert_config.json", tokenizer_args={"add_eos_token": True, "model_max_length": 64})
    assert_close(ours(folder), expected)
    change(folder / "sentence_bert_config.json", tokenizer_args={"add_prefix_space": True})
    with pytest.raises(SetupError, match="passes the tokenizer another add_prefix_space"):
        ours(folder)


@pytest.mark.parametrize("name", ["dot", "euclidean", "manhattan"])
def test_an_embedder_scores_by_the_similarity_that_it_names(tmp_path, name):
    theirs = embedder(tmp_path, "bert", "mean", similarity_fn_name=name)
    expected = theirs.similarity(theirs.encode(QUERY), theirs.encode(TEXTS[:3]))[0]
    assert_close(scores(LLM(tmp_path, **SETTINGS), QUERY, TEXTS[:3]), expected)


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta", "qwen3"])
def test_pairs_are_framed_and_cut_as_a_cross_encoder_does(tmp_path, model_type):
    from sentence_transformers import CrossEncoder

    plain = transformer(tmp_path / "plain", model_type, "AutoModelForSequenceClassification", num_labels=1)
    theirs = CrossEncoder(str(plain), max_length=48, device="cpu", prompts=PROMPTS, default_prompt_name="query")
    theirs.save(str(tmp_path), create_model_card=False)
    llm = LLM(tmp_path, **SETTINGS)
    for query in QUERY, TEXTS[2], TEXTS[3] * 2:  # the shorter, both, and the longer is cut
        expected = theirs.predict([(query, text) for text in TEXTS])
        assert_close(scores(llm, query, TEXTS, truncate_prompt_tokens=-1), expected)
    assert_close(scores(llm, QUERY, ["abcdefgh"], max_tokens_per_doc=3), theirs.predict([(QUERY, "abc")]))
    ranked = llm.rerank(QUERY, TEXTS, top_n=2, max_tokens_per_doc=4096)
    best = [each["corpus_id"] for each in theirs.rank(QUERY, TEXTS, top_k=2)]
    assert [(each.index, each.document) for each in ranked] == [(index, TEXTS[index]) for index in best]
    with pytest.raises(ValueError, match="cannot embed: use rerank"):
        llm.embed("Hello")


def test_a_language_model_scores_through_its_own_template(tmp_path):
    from sentence_transformers import CrossEncoder

    plain = transformer(tmp_path / "plain", "qwen3", "AutoModelForCausalLM")
    (plain / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    theirs = CrossEncoder(str(plain), max_length=96, device="cpu", prompts=PROMPTS, default_prompt_name="query")
    theirs.save(str(tmp_path), create_model_card=False)
    ours = scores(LLM(tmp_path, **SETTINGS), QUERY, TEXTS, truncate_prompt_tokens=-1)
    assert_close(ours, theirs.predict([(QUERY, text) for text in TEXTS]))


def test_the_first_qwen3_reranker_gets_its_wording_and_keeps_its_ending(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    transformer(tmp_path, "qwen3", "AutoModelForCausalLM")
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    opening = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        f"<Instruct>: Find\n<Query>: {QUERY}\n<Document>: "
    )
    ending = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"

    def theirs(document, most=None):
        last = tokenizer.encode(ending)
        tokens = tokenizer.encode(opening + document)[: most - len(last) if most else None] + last
        yes, no = model(torch.tensor([tokens])).logits[0, -1, tokenizer.convert_tokens_to_ids(["yes", "no"])]
        return (yes - no).sigmoid().item()

    llm = LLM(tmp_path, hf_overrides={"classifier_from_token": ["no", "yes"]}, **SETTINGS)
    assert_close(scores(llm, QUERY, TEXTS, instruction="Find"), [theirs(text) for text in TEXTS])
    cut = [theirs(text, 280) for text in TEXTS]
    assert cut[3] != theirs(TEXTS[3])
    assert_close(scores(llm, QUERY, TEXTS, instruction="Find", truncate_prompt_tokens=280), cut)
    assert_close(scores(llm, opening, [text + ending for text in TEXTS], truncate_prompt_tokens=280), cut)
    with pytest.raises(ValueError, match=r"documents\[0\]: .* cannot be cut leave no room in 99"):
        llm.rerank(QUERY, TEXTS, truncate_prompt_tokens=99)


def test_a_language_model_embeds_by_its_last_token_if_it_is_told_to(tmp_path):
    from sentence_transformers import SentenceTransformer

    transformer(tmp_path, "qwen3", "AutoModelForCausalLM")
    theirs = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS, normalize_embeddings=True)
    assert_close(LLM(tmp_path, hf_overrides={"runner": "pooling"}, **SETTINGS).embed(TEXTS), theirs)
    with pytest.raises(SetupError, match="no head to classify with"):
        LLM(tmp_path, hf_overrides={"convert": "classify"}, **SETTINGS)


def test_an_adapter_changes_an_embedding_as_merging_it_would(tmp_path):
    theirs = embedder(tmp_path / "base", "bert", "mean")
    merged = lora(tmp_path / "tuned", tmp_path / "base", seed=1, auto="AutoModel", target_modules=["query", "value"])
    llm = LLM(tmp_path / "base", lora_modules={"tuned": tmp_path / "tuned"}, **SETTINGS)
    before = theirs.encode(TEXTS[:3])
    theirs[0].model.load_state_dict(merged.state_dict())
    assert np.abs(theirs.encode(TEXTS[:3]) - before).max() > 0.01
    assert_close(llm.embed(TEXTS[:3], model="tuned"), theirs.encode(TEXTS[:3]))
    assert_close(llm.embed(TEXTS[:3]), before)
    with pytest.raises(ValueError, match=r"one of lora_modules \(tuned\)"):
        llm.embed("Hello", model="other")


def test_an_adapter_that_is_loaded_later_makes_a_reranker_of_a_model_with_no_head(tmp_path):
    from transformers import AutoTokenizer

    base = transformer(tmp_path / "base", "qwen3", auto="AutoModelForCausalLM", num_labels=1)
    merged = lora(tmp_path / "ranker", base, seed=1, auto="AutoModelForSequenceClassification", task_type="SEQ_CLS")
    with LLM(base, max_lora_rank=4, **SETTINGS) as llm, pytest.raises(SetupError, match=r"holds .*score\.weight"):
        llm.load_lora_adapter("ranker", tmp_path / "ranker")  # As it is, this model generates.

    as_reranker = {"architectures": ["Qwen3ForSequenceClassification"], "num_labels": 1}
    with LLM(base, hf_overrides=as_reranker, max_lora_rank=4, **SETTINGS | {"warmup": True}) as llm:
        llm.load_lora_adapter("ranker", tmp_path / "ranker")
        (ranked,) = llm.rerank(QUERY, TEXTS[:1], model="ranker")
        pair = AutoTokenizer.from_pretrained(base)(QUERY, TEXTS[0], return_tensors="pt")
        assert_close(ranked.score, merged(**pair).logits.sigmoid().item())
        with pytest.raises(ValueError, match="name an adapter that carries one"):
            llm.rerank(QUERY, TEXTS)
        llm.unload_lora_adapter("ranker")
        with pytest.raises(ValueError, match="must name one of"):
            llm.rerank(QUERY, TEXTS, model="ranker")
