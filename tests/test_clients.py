"""Real clients and a real browser, against a server process with real weights."""

import json
import re
import shutil
import subprocess
import sys
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from playwright.sync_api import expect, sync_playwright

import quantkit
from tests.serving import served, wait_until_idle
from tests.tiny import write_json, write_lines

KEY = "tide-table"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
UNIT = {"$defs": {"unit": {"enum": ["C", "F"]}}, "properties": {"unit": {"$ref": "#/$defs/unit"}}, "required": ["unit"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": UNIT | {"additionalProperties": False}}}
HOSTILE = """# Title
**Bold** `<b>` <img src=x onerror="document.title='owned'"> <script>document.title='owned'</script>
[run](javascript:alert(1)) ![picture](https://example.invalid/leak.png)

1. One
   - inner
2. Two

| a | b |
|---|---|
| <i>1</i> | 2 |

```html
<p>code</p>"""


@pytest.fixture(scope="module")
def server(smol_int4):
    with served(smol_int4, "--api-key", KEY) as own:
        yield own
        assert "France" not in own.log.read_text("utf-8")
        assert "Traceback" not in own.log.read_text("utf-8")


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture(scope="module")
def model(smol_int4):
    return quantkit.load(smol_int4)


def test_openai_chat_whole_and_streamed(client, model):
    (listed,), expected = client.models.list(), model.chat(QUESTION, max_new_tokens=30)
    asked = {"model": listed.id, "messages": QUESTION, "max_completion_tokens": 30, "user": "someone", "stop": None}
    whole = client.chat.completions.create(**asked, logprobs=True, top_logprobs=3)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert "Paris" in expected.text
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (expected.prompt_tokens, expected.new_tokens)
    assert b"".join(bytes(own.bytes) for own in choice.logprobs.content).decode() == expected.text
    assert all(
        len(own.top_logprobs) == 3 and own.top_logprobs[0].logprob == own.logprob for own in choice.logprobs.content
    )
    *chunks, last = client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert "".join(own.choices[0].delta.content or "" for own in chunks) == expected.text
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert [own.choices[0].finish_reason for own in chunks if own.choices[0].finish_reason] == [choice.finish_reason]


def test_openai_errors(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError) as raised:
        client.completions.create(model="any", prompt="France " * 9000)
    assert raised.value.code == "context_length_exceeded"


def test_openai_structured_output(client):
    class Place(pydantic.BaseModel):
        country: Literal["France", "Peru"]

    class Answer(pydantic.BaseModel):
        place: Place
        is_capital: bool | None

    reply = client.chat.completions.parse(model="any", messages=QUESTION, response_format=Answer)
    assert reply.choices[0].message.parsed.place.country == "France"


def test_openai_tool_call_and_its_result(client):
    asked = {"model": "any", "tools": [WEATHER], "max_tokens": 40}
    named = {"type": "function", "function": {"name": "weather"}}
    with client.chat.completions.stream(messages=QUESTION, tool_choice=named, **asked) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments)["unit"] in "CF"
    messages = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "14 degrees"}]
    assert client.chat.completions.create(messages=messages, tool_choice="none", **asked).choices[0].message.content
    cut = client.chat.completions.create(messages=QUESTION, tool_choice="required", **asked | {"max_tokens": 3})
    assert (cut.choices[0].finish_reason, cut.choices[0].message.tool_calls) == ("length", None)


def test_lm_eval_scores_and_generates(server, model, tmp_path):
    items = [("The capital of France is", ["Paris", "cheese"]), ("Two plus two equals", ["four", "blue"])]
    data = write_lines(tmp_path / "items.jsonl", [{"text": text, "choices": own} for text, own in items])
    task = {"dataset_path": "json", "test_split": "train", "doc_to_text": "text"}
    task["dataset_kwargs"] = {"data_files": str(data), "cache_dir": str(tmp_path / "cache")}
    choice = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0}
    free = {"output_type": "generate_until", "doc_to_target": "{{choices[0]}}"}
    free["generation_kwargs"] = {"until": ["."], "max_gen_toks": 8}
    for name, own, metric in (("pick", choice, "acc"), ("write", free, "exact_match")):
        write_json(tmp_path / f"{name}.yaml", task | own | {"task": name, "metric_list": [{"metric": metric}]})
    settings = f"base_url={server.url}/v1/completions,model=any,tokenizer_backend=remote,auth_token={KEY}"
    flags = [
        "--tasks",
        "pick,write",
        "--include_path",
        tmp_path,
        "--output_path",
        tmp_path / "out",
        "--log_samples",
        "--batch_size",
        "2",
    ]
    command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--model_args", settings, *flags]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", KEY)
        patch.setenv("HF_HUB_OFFLINE", "1")
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    picked, written = (
        json.loads(next(tmp_path.rglob(f"samples_{name}_*")).read_text("utf-8").splitlines()[0])
        for name in ("pick", "write")
    )
    logits, (paris,) = model.session().prefill(items[0][0]), model.tokenizer.encode(" Paris")
    assert picked["acc"] == 1
    assert float(picked["resps"][0][0][0]) == pytest.approx(
        logits[paris] - np.logaddexp.reduce(logits, dtype=float), abs=1e-4
    )
    assert written["resps"] == [[model.generate(items[0][0], raw=True, stop=".", max_new_tokens=8).text]]


@pytest.mark.skipif(not shutil.which("chromium"), reason="it needs chromium on PATH")
def test_the_page_in_a_browser(server):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests, failures = [], []
        page.on("request", lambda own: requests.append(own))
        page.on("pageerror", lambda own: failures.append(own))
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        for label, value in (("API key", KEY), ("System prompt", "Be brief."), ("Temperature", "0")):
            page.get_by_label(label).fill(value)

        def say(text):
            page.get_by_label("Message").fill(text)
            page.keyboard.press("Enter")

        say(QUESTION[0]["content"])
        expect(page.locator(".figures")).to_contain_text(re.compile(r"\d tokens/s"), timeout=60_000)
        expect(page.locator(".answer")).to_contain_text("Paris")
        assert requests[-1].post_data_json["messages"] == [{"role": "system", "content": "Be brief."}, *QUESTION]
        assert requests[-1].post_data_json["temperature"] == 0

        endless = {"ignore_eos": True, "logit_bias": {"2": -100}}
        page.route("**/completions", lambda own: own.continue_(post_data=own.request.post_data_json | endless))
        say("Tell a long story.")
        expect(page.locator(".answer").last).not_to_be_empty(timeout=60_000)
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".figures").last).to_have_text("Stopped")
        assert len(requests[-1].post_data_json["messages"]) == 4
        wait_until_idle(server, 5)

        event = f"data: {json.dumps({'choices': [{'delta': {'content': HOSTILE}}]})}\n\n"
        page.route("**/completions", lambda own: own.fulfill(body=event))
        page.get_by_role("button", name="New chat").click()
        say("<u>mine</u>")
        expect(page.locator(".answer pre")).to_have_text("<p>code</p>")
        expect(page.locator(".user")).to_have_text("<u>mine</u>")
        tags = page.locator("#log section div *").evaluate_all("nodes => nodes.map(own => own.localName).join(' ')")
        assert tags == "h2 p strong code a ol li p ul li p li p table tr th th tr td td pre code"
        assert (page.title(), failures) == ("quantkit", [])
        assert all(own.url.startswith(server.url) for own in requests)
