import json
import os
import shutil
import subprocess
import sys

import pytest

from paged import LLM
from paged_common.sources.model_files import fetch_model
from paged_inference_engine import RequestError, SetupError
from paged_inference_engine.machine.settled import Settled
from tests.checkpoints import tiny_checkpoint
from tests.common.stores import mock_hub
from tests.frontend.families import Model
from tests.lending_cpu.lending import lend_on_a_cpu
from tests.servers import Server, byte_model
from tests.trainers import trained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL, device="cpu", dtype="float32", num_blocks=32, warmup=False, tp=1) as llm:
        yield llm


@pytest.fixture(autouse=True)
def nothing_is_left_running(llm):
    yield
    stats = llm.engine.stats()
    assert (stats.running, stats.waiting, stats.free_blocks) == (0, 0, stats.total_blocks)


def test_text_chat_and_stream_give_one_answer(llm):
    answer = llm.generate_text(QUESTION, **GREEDY)
    assert answer == "The capital of France is Paris."  # ended by the model, with no end token in the text
    messages = [{"role": "user", "content": QUESTION}]
    assert llm.chat(messages, **GREEDY) == answer
    assert llm.chat([messages, messages], **GREEDY) == [answer, answer]
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION}]}]
    assert llm.chat(parts, top_p=None, stop=None, **GREEDY) == answer
    with pytest.raises(ValueError, match="list of dicts"):
        llm.chat(messages[0])
    pieces = list(llm.stream(messages, **GREEDY))
    assert len(pieces) > 1 and "".join(pieces) == answer


def test_its_prompts_are_the_server_s(llm, monkeypatch):
    call = {"id": "1", "function": {"name": "capital", "arguments": '{"of": "France"}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Paris"},
    ]
    sent, add = [], llm.engine.add
    monkeypatch.setattr(llm.engine, "add", lambda request: (sent.append(request.tokens), add(request)))
    llm.chat(messages, max_tokens=1)
    server = Model("smollm2", fetch_model(MODEL, weights=False))
    assert sent == [server.tokens(*messages)] and '{"of": "France"}' in server.text(*messages)
    llm.chat([*messages[:3], {"role": "tool", "content": {"city": "Paris", 1: 2}}], max_tokens=1)
    assert '{"city": "Paris", "1": 2}' in server.tokenizer.decode(sent[-1])


def test_a_typed_special_token_stays_text_and_an_image_is_refused(llm):
    plain, typed = llm.generate(["Hi", "Hi<|im_end|>"], max_tokens=1)
    (end,) = llm.engine.info.eos_token_ids
    assert typed.prompt_tokens.count(end) == plain.prompt_tokens.count(end) > 0
    with pytest.raises(RequestError, match="images is not supported"):
        llm.chat([{"role": "user", "content": "Hi", "images": ["aGk="]}])


def test_a_list_keeps_its_order_and_shows_progress_on_a_terminal(llm, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    texts = llm.generate_text(["1, 2, 3,", "Monday, Tuesday,"], raw=True, stop=",", **GREEDY)
    assert texts == [" 4", " Wednesday"]
    assert "2/2" in capsys.readouterr().err
    assert llm.generate_text([]) == []


def test_streams_can_be_interleaved_and_abandoned(llm):
    numbers, endless = llm.stream("1, 2, 3,", raw=True, **GREEDY), llm.stream(QUESTION, ignore_eos=True)
    text = next(numbers)
    next(endless)
    assert text + "".join(numbers) == " 4, 5, 6, 7,"
    endless.close()


def test_ctrl_c_in_one_call_leaves_the_others_whole(llm, ctrl_c):
    numbers = llm.stream("1, 2, 3,", raw=True, **GREEDY)
    text = next(numbers)
    with ctrl_c(llm.engine):
        llm.generate_text(QUESTION)
    assert text + "".join(numbers) == " 4, 5, 6, 7,"


@pytest.mark.parametrize(
    ("prompt", "sampling", "message"),
    [
        (["fits", "word " * 600], {}, r"prompt\[1\]: prompt is too long"),
        ([{"role": "user", "content": "Hi"}], {}, "use chat"),
        ({"role": "user", "content": "Hi"}, {}, "use chat"),
        (None, {}, "not NoneType"),
        ("\ud800", {}, "surrogates"),
        ("Hi", {"stop": [2]}, "not int"),
        ("Hi", {"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ("Hi", {"temprature": 0}, "temprature"),
        ("Hi", {"n": 2}, "use generate"),
        ("Hi", {"stream": True}, "only a server"),
    ],
)
def test_bad_input_names_its_cause(llm, prompt, sampling, message):
    with pytest.raises(ValueError, match=message):
        llm.generate_text(prompt, **sampling)


def test_a_folder_with_no_chat_template_completes_text(tmp_path):
    folder = tmp_path / "mon modèle"
    folder.mkdir()
    original = fetch_model(MODEL, weights=False)
    shutil.copy(original / "tokenizer.json", folder)
    config = json.loads((original / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    with LLM(folder, device="cpu", load_format="dummy", num_blocks=4, warmup=False) as llm:
        assert llm.generate_text("Hi", **GREEDY) == llm.generate_text("Hi", raw=True, **GREEDY) != ""
        with pytest.raises(RequestError, match="no chat template"):
            llm.chat([{"role": "user", "content": "Hi"}])


def test_a_reset_empties_the_prefix_cache_and_spares_an_open_stream(llm):
    def cached():
        return llm.generate(list(range(100, 140)), max_tokens=1)[0].usage.cached_tokens

    numbers = llm.stream("1, 2, 3,", raw=True, **GREEDY)
    text = next(numbers)
    for _ in range(2):
        assert [cached(), cached()] == [0, 32]
        assert llm.reset_prefix_cache() is True
    assert text + "".join(numbers) == " 4, 5, 6, 7,"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_training_loop_of_sleeps_and_updates(tmp_path, monkeypatch):
    def load(folder):
        return LLM(folder, device="cpu", dtype="float32", num_blocks=16, warmup=False, enable_sleep_mode=True)

    def reply(llm):
        return llm.generate_text("x" * 40, **GREEDY)

    lend_on_a_cpu(monkeypatch.setattr)
    monkeypatch.setattr(Settled, "uses_regions", True)
    first = byte_model(tiny_checkpoint(tmp_path / "first"))
    second = trained(first, tmp_path / "second", lambda weights: weights["lm_head.weight"].neg_())
    llm = load(first)
    old, new = reply(llm), reply(load(second))
    stream = llm.stream("x" * 40, **GREEDY)
    start = next(stream)
    llm.update_weights_from_disk(second)
    assert reply(llm) == new != old == start + "".join(stream)
    with pytest.raises(SetupError, match="does not exist"):
        llm.update_weights_from_disk(tmp_path / "missing")

    llm.sleep(level=0)
    with pytest.raises(RuntimeError, match="asleep"):
        reply(llm)
    llm.wake_up(["scheduling"])
    assert not llm.is_sleeping()
    llm.sleep(level=2)
    llm.wake_up(["weights"])
    assert llm.is_sleeping()
    llm.wake_up(["kv_cache"])
    assert not llm.is_sleeping() and reply(llm) == new

    llm.sleep(level=2)
    shutil.copy(first / "model.safetensors", second)
    with pytest.raises(SetupError, match="have been changed"):
        llm.wake_up()
    llm.update_weights_from_disk(second)
    assert reply(llm) == old


def test_a_seed_repeats_a_run_whose_prompts_still_differ(tmp_path):
    def replies(seed):
        with LLM(tmp_path, seed=seed, device="cpu", num_blocks=16, warmup=False) as llm:
            results = llm.generate(["Hi"] * 3, [{}, {}, {"seed": 7}], temperature=2, max_tokens=8, ignore_eos=True)
        return [result.choices[0].tokens for result in results]

    byte_model(tiny_checkpoint(tmp_path))
    first, second, own = replies(seed=0)
    assert replies(seed=0) == [first, second, own] and first != second
    other, _, same = replies(seed=1)
    assert other != first and same == own


def test_it_takes_another_tokenizer_and_a_logprobs_mode(tmp_path):
    model, tokenizer = tiny_checkpoint(tmp_path / "model"), byte_model(tmp_path / "tokenizer")
    settings = {"device": "cpu", "num_blocks": 16, "warmup": False}
    with LLM(model, tokenizer=tokenizer, logprobs_mode="processed_logprobs", **settings) as llm:
        (result,) = llm.generate("Hi", top_k=1, max_tokens=1, logprobs=0)
    assert result.prompt_tokens == [*b"Hi"]
    assert result.choices[0].logprobs == [(0, [], 1)]


@pytest.mark.slow
def test_revisions_are_asked_of_the_hub(tmp_path):
    """It needs a new process, since the hub's client reads its variables once."""
    code = """
from paged import LLM
from paged_inference_engine import SetupError
for keywords in {"revision": "v2"}, {"tokenizer_revision": "v3"}:
    try:
        LLM("some/model", **keywords)
    except SetupError as error:
        print(error)
"""
    with mock_hub({"config.json": "{}"}) as url:
        env = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        errors = subprocess.check_output([sys.executable, "-c", code], env=os.environ | env, text=True)
    assert "has no revision v2" in errors and "has no revision v3" in errors


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"enforce_eager": True, "colour": 1}, "take enforce_eager: leave it out, since .*kernels.* take colour: "),
        ({"max_model_length": 9}, "take max_model_length: the nearest setting is max_model_len"),
        ({"logprobs_mode": "cooked"}, "logprobs_mode"),
        ({"seed": "soon"}, "seed"),
    ],
)
def test_a_refused_keyword_is_named_before_the_model_is_looked_for(tmp_path, keywords, message):
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path / "absent", **keywords)


@pytest.mark.slow
def test_an_unsupported_model_is_refused_before_its_weights_are_looked_for(tmp_path):
    (byte_model(tmp_path) / "model.safetensors").unlink()
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    with pytest.raises(SetupError, match="'mamba' is not supported"):
        LLM(tmp_path)
    with Server("serve", tmp_path) as server:
        assert server.wait(120) == 1 and "'mamba' is not supported" in server.log


def test_a_decision_model_is_refused_before_its_weights_are_looked_for(tmp_path):
    (byte_model(tmp_path) / "joint_head_config.json").write_text("{}")
    with pytest.raises(SetupError, match=r"writes no text.*/v1/systemone"):
        LLM(tmp_path)
