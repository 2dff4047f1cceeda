"""The server under load and bad input, on a tiny model."""

import asyncio
import io
import json
import random
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import httpx2 as httpx
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quantkit
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.tokenizer import Tokenizer
from quantkit.formats.tool_calls import calls_in
from quantkit.inference.batching import Batcher
from quantkit.inference.prefixes import PrefixCache
from quantkit.server import requests
from quantkit.server.choices import divided
from quantkit.server.conversation import prompt_of
from quantkit.server.engine import Engine
from quantkit.server.errors import ApiError
from tests.serving import served, wait_until_idle
from tests.tiny import TEXT, our_logits, random_tokens

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
FUNCTIONS = {"weather": {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}, "time": {}}
LIMA = '{"city": "Lima", "days": 2}'
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 3) | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["type", "role", "1"]), inner),
)


@pytest.fixture(scope="module")
def server(int4):
    flags = "--batch-size", 8, "--queue", 16, "--cache-gb", 0.001, "--cors-origin", "http://app.test"
    with served(int4, *flags) as own:
        yield own
        assert "Traceback" not in own.log.read_text("utf-8")


@pytest.fixture(scope="module")
def model(int4):
    return quantkit.load(int4)


def events(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


@pytest.mark.parametrize("new", [0, 1])
def test_echo_scores_each_token_of_a_batch_of_id_lists(server, int4, new):
    prompts = [random_tokens(600), [7]]
    reply = server.http.post(COMPLETE, json={"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": new}).json()
    assert reply["usage"]["total_tokens"] == 601 + 2 * new
    for index, (choice, prompt) in enumerate(zip(reply["choices"], prompts, strict=True)):
        logits, scores = our_logits(int4, prompt), choice["logprobs"]
        expected = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
        following = [*prompt[1:], *[expected[-1].argmax()] * new]
        assert (choice["index"], scores["token_logprobs"][0], len(scores["tokens"])) == (index, None, len(prompt) + new)
        assert scores["token_logprobs"][1:] == pytest.approx(expected[range(len(following)), following], abs=1e-4)
        assert not new or scores["token_logprobs"][-1] == max(scores["top_logprobs"][-1].values())


def test_sampling_fields_reach_the_sampler(server, model):
    asked = {"prompt": "The tide", "max_tokens": 30, "ignore_eos": True, "temperature": 1, "seed": 3, "n": 2}
    extras = {"min_p": 0.2, "frequency_penalty": 1.5, "presence_penalty": 0.5, "logit_bias": {9: 2}}
    options = {"raw": True, "max_new_tokens": 30, "ignore_eos": True, "temperature": 1, "seed": 3}
    texts = [
        [own["text"] for own in server.http.post(COMPLETE, json=asked | more).json()["choices"]]
        for more in ({}, extras)
    ]
    assert texts == [[own.text for own in model.generate(["The tide"] * 2, **options, **more)] for more in ({}, extras)]
    assert len({*texts[0], *texts[1]}) == 4


@pytest.mark.parametrize(
    ("path", "given", "status", "message"),
    [
        (CHAT, {"content": b"{"}, 400, "Invalid JSON"),
        (CHAT, {"content": iter([b" " * 2**19] * 3)}, 413, "over 1,048,576 bytes"),
        (CHAT, {"json": {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}}, 400, "content.0.type"),
        (CHAT, {"json": HELLO | {"tool_choice": "required"}}, 400, "not among the tools"),
        (CHAT, {"json": HELLO | {"response_format": {"type": "json_schema"}}}, 400, "json_schema is missing"),
        (CHAT, {"json": HELLO | {"logit_bias": {"320": 1}}}, 400, "token ids from 320"),
        (CHAT, {"json": HELLO, "headers": {"Host": "rebound.test"}}, 403, "localhost"),
        (CHAT, {"json": HELLO, "headers": {"Origin": "http://other.test"}}, 403, "--cors-origin"),
        (CHAT, {"json": HELLO | {"repetition_penalty": 1e-300}}, 400, "must be from"),
        (COMPLETE, {"json": {"prompt": [-1]}}, 400, "token ids from -1"),
        (COMPLETE, {"json": {"prompt": ["a"] * 65, "n": 2}}, 400, "up to 128 choices"),
        (COMPLETE, {"json": {"prompt": "a", "suffix": "b"}}, 400, "does not support"),
        ("/v1/responses", {"json": HELLO}, 404, "/v1/chat/completions"),
    ],
)
def test_a_bad_request_gets_an_error_in_openais_shape(server, path, given, status, message):
    response = server.http.post(path, **given)
    assert (response.status_code, set(error := response.json()["error"])) == (
        status,
        {"message", "type", "param", "code"},
    )
    assert message in error["message"]


def test_an_allowed_origin_may_call(server):
    response = server.http.post(CHAT, json=HELLO, headers={"Origin": "http://app.test"})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "http://app.test")


@given(st.data())
def test_no_value_of_any_field_breaks_the_server(server, data):
    for path, kind, sound in ((CHAT, requests.Chat, HELLO), (COMPLETE, requests.Completion, {"prompt": "a"})) * 4:
        key = data.draw(st.sampled_from([own for own in kind.model_fields if not own.startswith("max_")]))
        response = server.http.post(path, content=json.dumps(sound | {key: data.draw(VALUES)}))
        assert response.status_code in (200, 400), response.text


@pytest.mark.parametrize("stream", [True, False])
def test_work_stops_when_its_client_leaves(server, stream):
    asked = {"prompt": "a", "n": 64, "max_tokens": 8000, "ignore_eos": True, "stream": stream}
    with pytest.raises(httpx.ReadTimeout), server.http.stream("POST", COMPLETE, json=asked, timeout=0.5) as response:
        next(response.iter_lines())
        raise httpx.ReadTimeout("enough")
    wait_until_idle(server, 5)


def test_200_mixed_requests_from_32_clients(server, model):
    def kind_of(number):
        return random.Random(number).choices(["whole", "streamed", "malformed", "long", "dropped"], [3, 3, 1, 1, 2])[0]

    def prompt(number):
        return f"{TEXT * (number % 5)} Request {number}"

    def send(number):
        kind, asked = kind_of(number), {"prompt": prompt(number), "max_tokens": 40, "ignore_eos": True}
        asked |= {"malformed": {"n": "many"}, "long": {"prompt": "é" * 9000}, "dropped": {"max_tokens": 7000}}.get(
            kind, {}
        )
        asked |= {"stream": kind in ("streamed", "dropped"), "seed": number, "temperature": 1}
        while True:
            with server.http.stream("POST", COMPLETE, json=asked) as response:
                if response.status_code == 429:
                    refusals.append(response.headers["retry-after"])
                elif response.status_code != 200 or kind == "dropped":
                    next(response.iter_lines())
                    return response.status_code
                else:
                    parts = events(response.read().decode()) if asked["stream"] else [json.loads(response.read())]
                    return "".join(own["choices"][0]["text"] for own in parts)
            time.sleep(0.05)

    def memory_after(numbers):
        with ThreadPoolExecutor(32) as clients:
            answers = list(clients.map(send, numbers))
        wait_until_idle(server)
        time.sleep(1.5)
        return answers, psutil.Process(server.pid).memory_info().rss

    refusals = []
    _, before = memory_after(range(1000, 1060))
    answers, after = memory_after(range(200))
    options = {"raw": True, "max_new_tokens": 40, "ignore_eos": True, "seed": 0, "temperature": 1}
    texts = [own.text for own in model.generate(list(map(prompt, range(200))), **options)]
    statuses = {"malformed": 400, "long": 400, "dropped": 200}
    assert answers == [statuses.get(kind_of(number), text) for number, text in enumerate(texts)]
    assert set(refusals) == {"1"}
    assert after < 1.05 * before
    assert "Request" not in server.log.read_text("utf-8")


@pytest.mark.parametrize(("disk_pages", "cached"), [(0, [0, 0, 0, 128]), (99, [0, 0, 192, 192])])
def test_cold_prefixes_come_back_from_disk(int4, model, disk_pages, cached):
    own = quantkit.load(int4)
    size = own.runner.backend.page_bytes
    prefixes = PrefixCache(own.runner, 2 * size, disk_pages * size, io.BytesIO())
    own.batcher, prompts = Batcher(own.runner, prefixes), [random_tokens(200, seed) for seed in (1, 2, 1, 1)]
    for prompt, count in zip(prompts, cached, strict=True):
        (job,) = set(own.run([own.job(prompt, {"max_new_tokens": 9})]))
        assert (job.cached_tokens, job.reply.text) == (count, model.stream(prompt, max_new_tokens=9).result.text)
        assert len(prefixes.held) == 2


def test_choices_of_one_prompt_read_it_once(server):
    asked = {"prompt": [random_tokens(1100, 77)] * 3, "max_tokens": 9}
    reply = server.http.post(COMPLETE, json=asked).json()
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 2 * 1024
    assert len({own["text"] for own in reply["choices"]}) == 1


def test_pages_that_a_job_shares_outlast_their_eviction(int4, model):
    own, shared = quantkit.load(int4), random_tokens(130)
    own.batcher = Batcher(own.runner, PrefixCache(own.runner, 2 * own.runner.backend.page_bytes, 0, io.BytesIO()))
    asked = [(shared, 1), (shared, 60), (shared, 2), *((random_tokens(200, seed), 2) for seed in range(1, 6))]
    first, *jobs = (own.job(prompt, {"max_new_tokens": count, "ignore_eos": True}) for prompt, count in asked)
    list(own.run([first]))
    waiting, running = deque(jobs), []
    while waiting or running:
        own.batcher.step(waiting, running, 2)
    assert [job.cached_tokens for job in jobs[:2]] == [128, 128]
    assert jobs[0].reply.text == model.stream(shared, max_new_tokens=60, ignore_eos=True).result.text


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (f'<tool_call>\n{{"name": "weather", "arguments": {LIMA}}}\n</tool_call>\n<tool_call>{{"name": "time"}}', 2),
        (f'<tool_call>[{{"name": "weather", "arguments": {json.dumps(LIMA)}}}]</tool_call>', 1),
        (f'{{"type": "function", "name": "weather", "parameters": {LIMA}}}', 1),
        (f'```json\n[{{"name": "weather", "arguments": {LIMA}}}, {{"name": "time", "arguments": {{}}}}]\n```', 2),
        ('[weather(city="Lima", days=2), time()]', 2),
        (
            "<tool_call><function=weather><parameter=city>\nLima\n</parameter><parameter=days>2</parameter></function>",
            1,
        ),
        ('{"name": "weather", "age": 3}', 0),
        ('{"name": "rain", "arguments": {}}', 0),
        ('[weather(city=__import__("os").getcwd())]', 0),
        ("[1] A footnote", 0),
        ('<tool_call>{"name": "weather", "argu', 0),
    ],
)
def test_each_familys_calls_are_found(text, calls):
    assert calls_in(text, FUNCTIONS) == [("weather", LIMA), ("time", "{}")][:calls]


@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<tool_call>", "<", "{", "`", "a", " ", "\n"])),
    st.booleans(),
    st.booleans(),
)
def test_a_stream_never_has_to_take_back_reasoning_or_content(pieces, thinking, has_tools):
    text = "".join(pieces)
    reasoning, content, _ = divided(text, thinking, has_tools, ended=True)
    for end in range(len(text) + 1):
        so_far = divided(text[:end], thinking, has_tools, ended=False)
        assert reasoning.startswith(so_far[0]) and content.startswith(so_far[1])


def test_reasoning_and_calls_are_set_apart():
    assert divided("<think>\nHm.\n</think>\n\nSo: <tool_call>{", False, True, True) == ("Hm.", "So:", " <tool_call>{")


def test_a_template_gets_one_system_turn_and_arguments_as_objects(tiny, copy_of):
    (model := copy_of(tiny)).joinpath("chat_template.jinja").write_text(
        "{{ [messages, tools, loud] | tojson }}", "utf-8"
    )
    call = {"id": "7", "type": "function", "function": {"name": "weather", "arguments": LIMA}}
    messages = [
        {"role": "system", "content": "One."},
        {"role": "developer", "content": [{"type": "text", "text": "Two."}]},
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning": "Hm."},
    ]
    chat = requests.Chat(messages=messages, tools=[{"function": {"name": "weather"}}], chat_template_kwargs={"loud": 1})
    tokenizer = Tokenizer(Checkpoint(model).files)
    (system, turn), (tool,), loud = json.loads(tokenizer.decode(prompt_of(chat, tokenizer)))
    assert (system["content"], tool["function"]["name"], loud) == ("One.\n\nTwo.", "weather", 1)
    assert (turn["tool_calls"][0]["function"]["arguments"], turn["reasoning_content"]) == (json.loads(LIMA), "Hm.")


def test_special_and_partial_tokens_are_spelt_apart(server, model):
    ids = [0, *model.tokenizer.encode_piece("é"), 1]
    reply = server.http.post(COMPLETE, json={"prompt": ids, "echo": True, "logprobs": 0, "max_tokens": 0}).json()
    assert reply["choices"][0]["logprobs"]["tokens"] == ["<s>", "bytes:\\xc3", "bytes:\\xa9", "</s>"]


def test_a_step_that_fails_is_reported_and_the_next_request_is_answered(int4, monkeypatch):
    model = quantkit.load(int4)

    async def answered(engine):
        ticket = engine.submit([job := model.job("Hi", {"max_new_tokens": 2})], streams=False)
        await anext(ticket.changes())
        return job.finish_reason

    with Engine(model, None, 2, 2) as engine:
        with monkeypatch.context() as patch, pytest.raises(ApiError) as raised:
            patch.setattr(model.runner.backend, "step", lambda *_: 1 / 0)
            asyncio.run(answered(engine))
        assert (raised.value.status, asyncio.run(answered(engine))) == (500, "length")


def test_a_schema_holds_from_the_end_of_a_thought(tiny, copy_of):
    (folder := copy_of(tiny)).joinpath("chat_template.jinja").write_text("{{ messages[0].content }}<think>", "utf-8")
    tokenizer = Tokenizer(Checkpoint(folder).files).backend
    tokenizer.add_tokens(["</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    bias = {tokenizer.token_to_id("</think>"): 4.0, 1: -100}
    reply = quantkit.load(folder).generate("Hi", json_schema={"enum": [7]}, logit_bias=bias, temperature=1, seed=1)
    reasoning, content, _ = divided(reply.text, True, False, True)
    assert (bool(reasoning), content) == (True, "7")


def test_a_port_that_is_taken_is_refused_before_loading(server, cli):
    done = cli("serve", "no-such-model", "--port", server.url.rpartition(":")[2])
    assert (done.status, "Choose another --host or --port" in done.err) == (2, True)
