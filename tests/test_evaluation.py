import json
import sys
from dataclasses import replace
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import quantkit
from quantkit import QuantkitError
from quantkit.backends import cpu
from quantkit.evaluation import recall
from quantkit.evaluation.divergence import KL, interval
from quantkit.evaluation.haystack import DEPTHS, TASKS, haystack
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.tokenizer import Tokenizer
from quantkit.progress import silent
from tests.tiny import TEXT, our_logits, write_lines

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_interval_holds_the_true_mean_though_a_rows_tokens_go_together():
    noise = torch.Generator().manual_seed(0)
    trials = [
        [SimpleNamespace(values=torch.randn(1, 4, generator=noise).expand(50, 4)) for _ in range(30)] for _ in range(40)
    ]
    spans = [interval(rows, KL) for rows in trials]
    assert sum(low < 0 < high for low, high in spans) >= 34
    assert np.mean([high - low for low, high in spans]) == pytest.approx(2 * 1.96 / 30**0.5, rel=0.1)
    assert interval(trials[0][:4], KL) is None


def test_sources_worst_examples_and_a_report_in_which_text_stays_text(int4, tiny, tmp_path, cli):
    hostile = "<script>x</script><img src=x>"
    chats = [{"prompt": f"{hostile} {number}", "completion": hostile} for number in range(6)]
    files = (
        write_lines(tmp_path / ("c.jsonl" if sys.platform == "win32" else "<b>.jsonl"), chats),
        write_lines(tmp_path / "b.jsonl", [{"text": TEXT}]),
    )
    arguments = "eval", int4, "--against", tiny, "--text", files[0], "--text", files[1], "--replies", 3
    result = json.loads(cli(*arguments, "--report", (page := tmp_path / "r.html"), "--json").out)
    alone = [quantkit.evaluate(int4, tiny, text=own, replies=0) for own in files]
    assert [own["kl"] for own in result["kl_by_source"]] == pytest.approx([own.kl for own in alone], rel=1e-3)
    assert result["kl_interval"][0] < result["kl"] < result["kl_interval"][1] < result["worst"][0]["kl"]
    assert (result["replies"]["count"], alone[1].kl_interval) == (3, None)

    tokens = Tokenizer(Checkpoint(tiny).files).encode(TEXT)
    p, q = (torch.tensor(our_logits(own, tokens, "reference")).log_softmax(1) for own in (tiny, int4))
    kls, (example,) = (p.exp() * (p - q)).sum(1), alone[1].worst
    assert (example.kl, example.checkpoint[0][1]) == pytest.approx(
        (kls.max().item(), q[kls.argmax()].max().exp().item()), rel=1e-3
    )

    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.feed(page.read_text("utf-8"))
    assert "svg" in tags and "&lt;script&gt;" in page.read_text("utf-8")
    assert not {"script", "img", "b", "src", "href"} & set(tags)
    assert cli(*arguments, "--report", page).status == 0
    assert "not an earlier report" in cli(*arguments, "--report", files[1]).err


def test_an_original_that_does_not_fit_is_still_scored(int4, tiny, monkeypatch, caplog):
    require_room = cpu._require_room
    monkeypatch.setattr(cpu, "_require_room", lambda own, size: require_room(own, size if own.quantization else 10**15))
    replies = quantkit.evaluate(int4, tiny, samples=1, replies=2).replies
    assert (replies.count, replies.original_stop_rate) == (2, None)
    assert "replies and recall are left out" in caplog.text


@pytest.mark.parametrize("length", [1024, 3000])
def test_a_document_holds_each_answer_at_its_depth(length):
    tokenizer = Tokenizer(Checkpoint(SMOL).files)
    document = haystack(tokenizer, length, 0)
    text = tokenizer.decode(document.tokens)
    assert length - 40 < len(document.tokens) < length - 10
    for task, depth, opening, answer in document.questions:
        stated = f"group{answer}." if task == "classification" else opening + answer
        assert text.index(stated) / len(text) == pytest.approx(depth, abs=0.1)
        assert text.count(opening) == (task != "classification")


def test_a_real_model_finds_what_is_there_and_not_what_is_missing():
    model = quantkit.load(SMOL)
    ((length, document),) = recall.documents(model.tokenizer, 1024, 1)
    other = replace(document, questions=haystack(model.tokenizer, length, 1).questions)
    found, missed = (
        recall.answers(model.runner, model.tokenizer, [(length, own)], "", silent) for own in (document, other)
    )
    ours, theirs = recall.accuracies(recall.recalls(found, missed), "retrieval", length)
    assert (ours >= 0.6, theirs) == (True, 0)


def test_long_context_reports_every_task_length_and_depth(int4, tiny, tmp_path, cli):
    arguments = "eval", int4, "--against", tiny, "--long-context", "--documents", 1, "--samples", 1, "--replies", 0
    result = json.loads(
        cli(*arguments, "--seq-len", 3000, "--kv-bits", 8, "--json", "--report", tmp_path / "r.html").out
    )
    cells = result["long_context"]
    assert {(own["task"], own["depth"]) for own in cells if own["length"] == 3000} == {
        (a, b) for a in TASKS for b in DEPTHS
    }
    assert all(own["log_probability"] == pytest.approx(own["original_log_probability"], rel=0.1) for own in cells)
    assert result["kl_by_position"][-1]["stop"] == 3000
    assert "Long context: multi-key" in (tmp_path / "r.html").read_text("utf-8")
    with pytest.raises(QuantkitError, match="--long-context needs"):
        quantkit.evaluate(int4, tiny, long_context=True, seq_len=200)


def test_no_document_is_lost_to_a_tokenizer_that_spells_questions_briefly():
    words = SimpleNamespace(encode=str.split, encode_piece=str.split)
    lengths = [length for length, _ in recall.documents(words, 4096, 3)]
    assert lengths == [1024] * 3 + [2048] * 3 + [4096] * 3
    with pytest.raises(QuantkitError, match="--long-context needs"):
        recall.documents(words, 200, 1)


def test_one_question_that_is_too_long_leaves_the_other_replies(int4, tiny, tmp_path):
    chats = [{"prompt": own, "completion": "No."} for own in ("Tide?", "é" * 5000, "Quay?")]
    result = quantkit.evaluate(int4, tiny, text=write_lines(tmp_path / "chats.jsonl", chats))
    assert result.replies.count == 2
