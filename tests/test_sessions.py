import asyncio
import json
import subprocess
import sys
import threading
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quantkit
from quantkit import QuantkitError
from quantkit.backends.base import PAGE_TOKENS
from quantkit.formats.tensors import read_shard, write_shard
from quantkit.inference.runner import Runner
from tests.tiny import BOS, TEXT, make_model, our_logits, random_tokens, relative_error, write_json

SHORT = {"max_new_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(int4):
    return quantkit.load(int4, "cpu")


def pages(model, count):
    return count * model.runner.backend.page_bytes


def last_logits(model, tokens):
    return list(model.runner.score(tokens))[-1][-1]


def seen(session):
    return session._history.seen


@pytest.fixture
def rows_read(monkeypatch):
    counts, advance = [], Runner.advance
    monkeypatch.setattr(
        Runner, "advance", lambda self, batch: counts.append(len(batch[0].tokens)) or advance(self, batch)
    )
    return counts


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_extending_gives_the_logits_of_one_prefill(int4, backend):
    tokens, session = random_tokens(700), quantkit.load(int4, backend).session()
    session.prefill(tokens[:63])
    session.step(np.int64(tokens[63]))
    assert relative_error(session.extend(tokens[64:]), our_logits(int4, tokens, backend)[-1]) < 1e-5


@given(st.lists(st.tuples(st.sampled_from(["extend", "slide", "replay"]), st.integers(1, 300)), max_size=8))
def test_a_session_keeps_its_budget_its_system_prompt_and_every_token(model, actions):
    session, system = model.session("Mind the tide.", pages(model, 3)), model.tokenizer.encode("Mind the tide.")
    logits, everything = session.prefill([5]), [*system, 5]
    for action, size in actions:
        if action == "extend":
            logits = session.extend(new := random_tokens(size, size))
            everything += new
            assert seen(session)[-min(size, 100) :] == new[-100:]
        elif action == "slide":
            logits = session.slide(size)
        else:
            logits = session.replay(start := size % len(everything), stop := min(start + 60, len(everything)))
            assert set(range(start, stop)) <= set(session._history.window)
        assert 0 < session.kv_bytes <= pages(model, 3)
        assert (session.tokens, seen(session)[: len(system)]) == (everything, system)
        assert sorted(session.evicted + seen(session)) == sorted(everything)
        assert np.array_equal(logits, last_logits(model, seen(session)))


def test_a_conversation_reads_only_what_is_new_and_answers_as_chat_does(model, rows_read):
    session = model.session("Be brief.")
    session.chat(TEXT * 6, **SHORT)
    rows_read.clear()
    reply = session.chat("And the herons?", **SHORT, speculation=False)
    assert rows_read[0] < 90 < reply.prompt_tokens / 2
    assert reply.text == model.chat(session.messages[:-1], system="Be brief.", **SHORT).text
    assert session.messages[-1] == {"role": "assistant", "content": reply.text}


def test_a_conversation_outlives_its_budget_by_dropping_whole_turns(model):
    session = model.session("Be brief.", pages(model, 4))
    for number in range(12):
        assert session.chat(f"Question {number}?", **SHORT).new_tokens == 12
        assert session.kv_bytes <= pages(model, 4)
        assert model.tokenizer.decode(seen(session)).startswith("<s>system: Be brief.</s>user: Question ")
    assert "Question 0?" in model.tokenizer.decode(session.evicted)
    session.replay(*session.turns[:2])
    assert model.tokenizer.decode(seen(session)).startswith("<s>system: Be brief.</s>user: Question 0?")
    with pytest.raises(QuantkitError, match="this session holds 256"):
        session.chat(TEXT * 20)
    assert len(session.messages) == 24


def test_a_reply_that_is_cancelled_or_left_stays_in_the_history_as_far_as_it_got(model):
    session = model.session()
    first = next(session.stream("One", max_new_tokens=400, ignore_eos=True, speculation=False))
    stream = session.stream("Two", max_new_tokens=400, ignore_eos=True)
    next(stream)
    stream.cancel()
    assert (stream.result.finish_reason, session.messages[1]["content"]) == ("cancelled", first)
    assert stream.result.new_tokens < 50


def test_a_saved_session_goes_on_without_reading_again_and_on_other_weights_by_reading(
    model, tiny, tmp_path, rows_read
):
    session = model.session("Be brief.")
    session.chat(TEXT * 6, **SHORT)
    session.save(path := tmp_path / "talk")
    assert sys.platform == "win32" or path.stat().st_mode & 0o077 == 0
    same, other = (own.session().load(path) for own in (model, quantkit.load(tiny, "cpu")))
    assert (same.messages, same.system, other.tokens) == (session.messages, "Be brief.", session.tokens)
    assert (other.kv_bytes, same.kv_bytes) == (0, pages(model, (len(session.tokens) - 1) // PAGE_TOKENS))
    rows_read.clear()
    text = same.chat("More?", **SHORT).text
    assert rows_read[0] < 2 * PAGE_TOKENS
    assert text == session.chat("More?", **SHORT).text
    small = model.session(max_bytes=pages(model, 2)).load(path)
    assert small.chat("More?", **SHORT).prompt_tokens < 128 >= small.kv_bytes / pages(model, 1) * PAGE_TOKENS


def test_a_session_of_the_first_format_opens(model, tmp_path):
    history = {"system": None, "messages": [], "tokens": [BOS, 5, 6, 7], "window": [0, 2, 3], "kept": 1, "turns": []}
    record = {"version": 1, "vocabulary": model.session()._vocabulary, "cache": "another", "history": history}
    write_shard(tmp_path / "old", {"quantkit_session": np.frombuffer(json.dumps(record).encode(), np.uint8)})
    session = model.session().load(tmp_path / "old")
    assert session.evicted == [5]
    assert np.array_equal(session.step(8), last_logits(model, [BOS, 6, 7, 8]))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "later release"),
        ('"vocabulary": "', '"vocabulary": "x', "another tokenizer"),
        ('"window": [0', '"window": [7', "damaged"),
        ('"tokens": [5', '"tokens": [999', "token ids from"),
        ('"kept"', '"held"', "damaged"),
    ],
)
def test_a_bad_session_file_is_explained_and_changes_nothing(model, tmp_path, old, new, message):
    session = model.session()
    session.prefill([5, 6])
    session.save(path := tmp_path / "talk")
    record = read_shard(path)["quantkit_session"].read().tobytes().decode()
    write_shard(path, {"quantkit_session": np.frombuffer(record.replace(old, new).encode(), np.uint8)})
    with pytest.raises(QuantkitError, match=message):
        session.load(path)
    assert session.tokens == [5, 6]


def test_saving_overwrites_no_other_file(model, tmp_path):
    write_json(path := tmp_path / "notes.json", {"mine": 1})
    with pytest.raises(QuantkitError, match="not a saved session"):
        model.session().save(path)
    assert [own.read_text("utf-8") for own in tmp_path.iterdir()] == ['{"mine": 1}']


def test_a_recurrent_model_slides_and_loads_by_reading_again_and_refuses_a_budget(tmp_path):
    model, tokens = quantkit.load(make_model(tmp_path / "model", "mamba"), "reference"), random_tokens(90)
    session = model.session()
    session.prefill(tokens[:70])
    assert relative_error(session.extend(tokens[70:]), last_logits(model, tokens)) < 1e-4
    assert relative_error(session.slide(10), last_logits(model, tokens[10:])) < 1e-4
    session.save(tmp_path / "talk")
    assert relative_error(session.load(tmp_path / "talk").step(3), last_logits(model, [*tokens[10:], 3])) < 1e-4
    with pytest.raises(QuantkitError, match="recurrent layers takes no limit"):
        model.session(max_bytes=10**9)


def test_awaiting_load_leaves_the_loop_free(int4, monkeypatch):
    released, tokenizer = threading.Event(), quantkit.inference.loading.Tokenizer
    monkeypatch.setattr("quantkit.inference.loading.Tokenizer", lambda files: released.wait(20) and tokenizer(files))

    async def main():
        asyncio.get_running_loop().call_soon(released.set)
        with pytest.raises(QuantkitError):
            await quantkit.load(Path(int4, "nowhere"))
        return await quantkit.load(int4), quantkit.load(int4)

    assert len({own.generate("Hi", **SHORT).text for own in asyncio.run(main())}) == 1


def test_jobs_that_outgrow_the_cache_take_turns_and_give_the_same_text(int4, monkeypatch):
    model, options = (
        quantkit.load(int4, "cpu"),
        {"max_new_tokens": 500, "ignore_eos": True, "temperature": 1, "seed": 1},
    )
    expected = [own.text for own in model.generate(["a", "b", "c"], **options)]
    model = quantkit.load(int4, "cpu")
    monkeypatch.setattr(model.batcher, "page_budget", 15)
    assert [own.text for own in model.generate(["a", "b", "c"], **options)] == expected
    assert len(model.runner.backend.pages) <= 15


def test_a_json_schema_is_enforced_even_on_a_random_model(model):
    schema = {"type": "object", "properties": {"tide": {"enum": ["high", "low"]}}, "required": ["tide"]}
    for reply in model.generate(["a"] * 4, json_schema=schema | {"additionalProperties": False}, temperature=1, seed=0):
        assert (json.loads(reply.text)["tide"] in ("high", "low"), reply.finish_reason) == (True, "stop")
    with pytest.raises(QuantkitError, match="schema cannot be enforced"):
        model.generate("a", json_schema={"type": "tide"})


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a pseudo-terminal")
def test_chat_in_a_terminal(int4, model, tmp_path):
    import pexpect

    flags = ["--session", str(tmp_path / "talk"), "--max-new-tokens", "8000", "--temperature", "0.01", "--seed", "0"]
    child = pexpect.spawn(sys.executable, ["-m", "quantkit", "chat", str(int4), *flags], timeout=60)
    for keys in ("\x1b[200~two\nlines\x1b[201~\r", "\x1b[A\r"):  # a paste, and then the same from the history
        child.expect_exact("\x1b[?2004h")
        child.send(keys)
        child.expect(rb"\x1b\[\?2004l[^\x1b]{40}")
        child.sendintr()
        child.expect("cancelled")
    child.expect_exact("\x1b[?2004h")
    child.sendeof()
    child.expect(pexpect.EOF)
    assert child.wait() == 0
    assert [own["content"] for own in model.session().load(tmp_path / "talk").messages[::2]] == ["two\nlines"] * 2


def test_piped_chat_says_when_it_drops_history(int4, model, cli, tmp_path, monkeypatch):
    (tmp_path / "in").write_text("The tide?\r\n\r\n" * 8 + TEXT * 20 + "\n/exit\nUnread\n", encoding="utf-8-sig")
    with (tmp_path / "in").open() as lines:
        monkeypatch.setattr(sys, "stdin", lines)
        done = cli("chat", int4, "--max-new-tokens", 20, "--cache-gb", pages(model, 3.5) / 1e9)
    assert (done.status, done.err.count("new tokens at")) == (0, 8)
    assert "no longer fit" in done.err
    assert "this session holds 192" in done.err


def test_a_chat_that_is_killed_keeps_its_finished_turns(int4, model, tmp_path):
    flags = ["--session", tmp_path / "talk", "--max-new-tokens", "3"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-m", "quantkit", "chat", int4, *flags], **pipes) as child:
        child.stdin.write(b"One\nTwo\n")
        child.stdin.flush()
        assert len(list(islice((line for line in child.stderr if b"new tokens at" in line), 2))) == 2
        child.kill()
    assert model.session().load(tmp_path / "talk").messages[0]["content"] == "One"
