import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

import quantkit
from quantkit import QuantkitError
from quantkit.inference.reply import Reply
from quantkit.inference.sampling import Sampler, Sampling
from quantkit.inference.speculation import PromptLookup, StepCosts
from quantkit.workflows.prompts import answer_file
from tests.tiny import BOS, TEXT, edit_json, make_model, tokenizer_json, transformers_logits, write_lines

SHORT = {"max_new_tokens": 24, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(int4):
    return quantkit.load(int4)


def tokens_of(model, prompt, **options):
    job = model.job(prompt, options)
    steps = len(list(model.run([job])))
    return job.tokens[: job.prompt_tokens], job.tokens[job.prompt_tokens :], steps


def test_greedy_decoding_follows_transformers(tiny):
    prompt, reply, _ = tokens_of(quantkit.load(tiny), "The tide", **SHORT)
    assert transformers_logits(tiny, prompt + reply)[len(prompt) - 1 : -1].argmax(-1).tolist() == reply


def test_the_template_applies_unless_raw_and_there_is_one_bos(model):
    templated, raw = (
        tokens_of(model, "Hi", max_new_tokens=1, **own)[0] for own in ({"system": "Be brief"}, {"raw": True})
    )
    spell = model.tokenizer.backend.decode
    assert spell(templated, skip_special_tokens=False) == "<s>system: Be brief</s>user: Hi</s>assistant: "
    assert spell(raw, skip_special_tokens=False) == "<s>Hi"
    assert templated.count(BOS) == raw.count(BOS) == 1


def test_every_eos_id_ends_the_reply(model, int4, copy_of):
    _, reply, _ = tokens_of(model, "Hi", **SHORT)
    edit_json((folder := copy_of(int4)) / "generation_config.json", eos_token_id=[319, reply[5]])
    result = quantkit.load(folder).generate("Hi")
    assert (result.finish_reason, result.new_tokens) == ("stop", reply.index(reply[5]) + 1)


def test_a_reply_ends_at_the_context_and_a_longer_prompt_is_refused(tmp_path):
    model = quantkit.load(make_model(tmp_path, max_position_embeddings=40))
    result = model.generate("Hi", ignore_eos=True)
    assert (result.finish_reason, result.prompt_tokens + result.new_tokens) == ("length", 40)
    with pytest.raises(QuantkitError, match="the model takes 40"):
        model.generate(TEXT * 2)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": -1},
        {"max_new_tokens": 0},
        {"stop": [""]},
        {"seed": -1},
        {"raw": True, "system": "a"},
        {"temprature": 1},
    ],
    ids=str,
)
def test_bad_options_are_refused(model, options):
    with pytest.raises(QuantkitError):
        model.generate("Hi", **options)


def test_a_seed_repeats_and_batching_changes_nothing(model):
    prompts = [TEXT * count for count in (1, 30, 2)] + ["Hi"] * 20
    together = [own.text for own in model.generate(prompts, temperature=1, seed=5, **SHORT)]
    assert together == [model.generate(p, temperature=1, seed=5 + i, **SHORT).text for i, p in enumerate(prompts)]
    assert len(set(together)) == len(prompts)


def test_threads_and_abandoned_streams_do_not_disturb_each_other(model):
    prompts = [f"Prompt {number}" for number in range(8)]
    expected, abandoned = [model.generate(prompt, **SHORT).text for prompt in prompts], model.stream(TEXT, **SHORT)
    next(abandoned)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: "".join(model.stream(prompt, **SHORT)), prompts)) == expected


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.3, "seed": 1, "repetition_penalty": 1.05}], ids=str)
def test_speculation_changes_no_token(model, int4, tiny, sampling):
    options = {"max_new_tokens": 300, "ignore_eos": True} | sampling
    _, plain, steps = tokens_of(model, TEXT, speculation=False, **options)
    assert steps == 300
    assert tokens_of(model, TEXT, **options)[1] == plain
    assert tokens_of(quantkit.load(int4, draft=tiny), TEXT, **options)[1] == plain


def test_right_guesses_save_steps_and_wrong_ones_do_no_harm(model):
    prompt, plain, _ = tokens_of(model, TEXT, speculation=False, **SHORT)

    class TwoRightOneWrong:
        def propose(self, tokens, limit, costs):
            right = plain[len(tokens) - len(prompt) :]
            return [*right[:2], (right[2] + 1) % 320 if right[2:] else 0][:limit]

        def close(self):
            pass

    job = model.job(TEXT, SHORT)
    job.drafter = TwoRightOneWrong()
    assert len(list(model.run([job]))) == 9
    assert job.tokens == prompt + plain


def test_prompt_lookup_copies_a_repeat_and_backs_off_when_wrong():
    passage = list(range(100, 140))
    assert PromptLookup().propose(passage + passage[:12], 50, StepCosts())[:3] == [112, 113, 114]
    lookup, tokens = PromptLookup(), []
    for novel in range(1000, 1100):  # the same opening, and never the same sequel
        tokens += [1, 2, novel]
        guesses = lookup.propose(tokens[:-1], 50, StepCosts())
        lookup.propose(tokens, 50, StepCosts())
    assert guesses == []


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(1.0), [0.1, 0.5, 0.15, 0.25]),
        (Sampling(0.5), np.array([0.01, 0.25, 0.0225, 0.0625]) / 0.345),
        (Sampling(1.0, top_k=3), np.array([0, 0.5, 0.15, 0.25]) / 0.9),
        (Sampling(1.0, top_p=0.7), np.array([0, 0.5, 0, 0.25]) / 0.75),
        (Sampling(1.0, repetition_penalty=2.0), np.array([0.1, 0.25, 0.15, 0.25]) / 0.75),
    ],
)
def test_the_sampler_draws_from_the_right_distribution(sampling, expected):
    sampler, logits = Sampler(sampling, 0), np.log(np.array([0.1, 0.5, 0.15, 0.25], np.float32))
    counts = Counter(sampler(logits, [1, 1]) for _ in range(4000))
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(list(expected), abs=0.025)


def test_sampling_defaults_come_from_the_generation_config():
    unset = dict.fromkeys(["temperature", "top_p", "top_k", "repetition_penalty"])
    config = {"temperature": 0.6, "top_p": 0.9}
    assert Sampling.over(config | {"do_sample": True}, **unset) == Sampling(0.6, 0.9)
    assert Sampling.over(config | {"top_k": -1}, **unset).temperature == 0
    assert Sampling.over({}, **unset | {"top_k": 5}) == Sampling(1.0, top_k=5)


@given(st.text("ab é€😀\n", max_size=30), st.lists(st.text("ab€", min_size=2, max_size=3), max_size=1))
def test_streamed_pieces_are_whole_characters_and_end_before_the_stop(text, stops):
    tokenizer = Tokenizer.from_str(tokenizer_json())
    reply, pieces = Reply(tokenizer, tokenizer.encode("😀😀").ids, stops), []
    for token in tokenizer.encode(text, add_special_tokens=False).ids:
        if not reply.stopped:
            reply.add(token)
            pieces.append(reply.take())
    reply.close()
    assert "".join([*pieces, reply.take()]) == reply.text == (text.split(stops[0])[0] if stops else text)


def test_a_prompts_file_keeps_order_survives_bad_lines_and_resumes(model, tmp_path):
    records = [{"id": 0, "prompt": TEXT * 9}, {"id": 1}, {"id": 2, "messages": [{"role": "user", "content": "Hi"}]}]
    source, out = write_lines(tmp_path / "in.jsonl", records), tmp_path / "out.jsonl"
    source.write_text(source.read_text("utf-8") + '\nnot json\n{"id": 4, "prompt": "Hi"}', encoding="utf-8")
    assert answer_file(model, source, out, SHORT).failed == 2
    lines = out.read_bytes().splitlines(keepends=True)
    answers = [json.loads(line) for line in lines]
    assert [answer.get("id") for answer in answers] == [0, 1, 2, None, 4]
    assert answers[2]["text"] == answers[4]["text"] == model.generate("Hi", **SHORT).text
    assert answers[3]["error"].startswith("Line 5: It is not valid JSON")

    out.write_bytes(lines[0] + lines[1] + lines[2][:60])
    again = answer_file(model, source, out, SHORT)
    assert (again.resumed, again.failed) == (2, 2)
    assert [json.loads(line).get("text") for line in out.read_bytes().splitlines()] == [
        own.get("text") for own in answers
    ]

    for target, options in ((out, SHORT | {"temperature": 1}), (source, SHORT)):
        before = target.read_bytes()
        with pytest.raises(QuantkitError, match="not an answer to these prompts"):
            answer_file(model, source, target, options)
        assert target.read_bytes() == before


def test_a_special_token_can_be_a_stop(model):
    assert BOS in model.job("Hi", {"stop": "<s>"}).end_tokens
    assert BOS not in model.job("Hi", {}).end_tokens
