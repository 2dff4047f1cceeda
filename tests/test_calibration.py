import json

import pytest

from quantkit import QuantkitError, bundle
from quantkit.calibration.rows import RowReader
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.tokenizer import Tokenizer
from tests.tiny import BOS, TEXT, edit_json, write_lines

CHAT = [{"role": "user", "content": "Où est le quai?"}, {"role": "assistant", "content": TEXT}]


@pytest.fixture
def read(tiny):
    return lambda *paths, seq_len=512, budget=10**6: RowReader(Checkpoint(tiny), seq_len).read(paths, budget)


def test_input_ids_are_used_exactly_as_given(read, tmp_path):
    given = [[5, 6, 7] * 300, [9], [BOS, BOS, 4]]
    assert read(write_lines(tmp_path / "a.jsonl", [{"input_ids": row} for row in given]), seq_len=8, budget=8) == given


def test_short_samples_are_all_used(read, tiny, tmp_path):
    texts = [f"Sample {number} is a short one." for number in range(200)]
    rows = read(write_lines(tmp_path / "a.jsonl", [{"text": text} for text in texts]))
    assert sorted(Tokenizer(Checkpoint(tiny).files).backend.decode(row) for row in rows) == sorted(texts)


def test_every_row_has_one_bos(read, tmp_path):
    records = [{"messages": CHAT}, {"text": TEXT * 9}, {"text": "<s>Spelled out"}]
    rows = read(write_lines(tmp_path / "a.jsonl", records), seq_len=40)
    assert all(row[0] == BOS and row.count(BOS) == 1 and len(row) <= 40 for row in rows)


def test_the_budget_is_met_exactly_and_shared_between_files(read, tiny, tmp_path):
    for name, word in (("a", "1 "), ("b", "2 ")):
        (tmp_path / f"{name}.txt").write_text(f"{word * 40}\n" * (500 if name == "a" else 50), encoding="utf-8")
    rows = read(tmp_path / "a.txt", tmp_path / "b.txt", seq_len=50, budget=1000)
    one = Tokenizer(Checkpoint(tiny).files).backend.token_to_id("1")
    assert sum(map(len, rows)) == 1000
    assert sum(len(row) for row in rows if one in row) == pytest.approx(500, abs=50)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_file_as_people_save_it_gives_the_same_rows(read, tmp_path, name):
    lines = [json.dumps(record, ensure_ascii=False) for record in ({"messages": CHAT}, {"text": TEXT})]
    clean = "\n".join(lines if name.endswith("jsonl") else ["Où?", TEXT.strip()])
    (tmp_path / name).write_bytes(clean.encode())
    expected = read(tmp_path / name)
    (tmp_path / name).write_bytes(f"\ufeff\n{clean}\n\n".replace("\n", "\r\n").encode())
    assert read(tmp_path / name) == expected


def test_a_json_array_reads_like_lines(read, tmp_path):
    records = [{"messages": CHAT}, {"text": TEXT}]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=2), encoding="utf-8")
    assert read(tmp_path / "a.json") == read(write_lines(tmp_path / "a.jsonl", records))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"text": "a"}\n{"text": ', "line 2: It is not valid JSON"),
        (b'{"body": "a"}', "line 1 needs one of the keys .* It has: body"),
        (b'{"messages": [{"role": "human", "content": "a"}]}', "line 1: Unknown role 'human'"),
        (b'{"text": 5}', "must be a string"),
        (b'{"input_ids": [1, 320]}', "line 1 has token ids from 1 to 320"),
        (b'{"input_ids": [-1]}', "token ids from -1"),
        (b'{"input_ids": [1.5]}', "whole numbers"),
        (b'{"input_ids": []}', "no tokens"),
        (b'{"messages": [{"from": "human", "value": "a"}]}', "line 1: Message 1 needs a `role`"),
        ('{"text": "a"}'.encode("utf-16"), "not UTF-8"),
        (b"\n", "holds no text"),
    ],
)
def test_a_bad_file_is_explained(read, tmp_path, data, message):
    (tmp_path / "a.jsonl").write_bytes(data)
    with pytest.raises(QuantkitError, match=message):
        read(tmp_path / "a.jsonl")


def test_the_held_out_text_is_not_in_the_corpus():
    corpus, held_out = (set(path.read_text(encoding="utf-8").splitlines()) for path in (bundle.CORPUS, bundle.HELD_OUT))
    assert len(corpus) > len(held_out) > 10
    assert not corpus & held_out


def test_json_lines_under_another_name_are_not_read_as_prose(read, tmp_path):
    records = [{"id": 1, "text": TEXT}]
    assert read(write_lines(tmp_path / "a.txt", records)) == read(write_lines(tmp_path / "a.jsonl", records))


def test_tools_stored_as_text_are_parsed(tiny, copy_of, tmp_path):
    (model := copy_of(tiny)).joinpath("chat_template.jinja").write_text("{{ tools | tojson }}", encoding="utf-8")
    tools, reader = [{"name": "tide"}], RowReader(Checkpoint(model), 512)
    file = write_lines(tmp_path / "a.jsonl", [{"messages": CHAT, "tools": own} for own in (tools, json.dumps(tools))])
    assert [reader.tokenizer.backend.decode(row) for row in reader.read([file], 999)] == [json.dumps(tools)] * 2


def test_a_token_that_only_the_tokenizer_config_adds_is_one_token(tiny, copy_of):
    model = copy_of(tiny)
    size = Tokenizer(Checkpoint(model).files).backend.get_vocab_size()
    edit_json(model / "tokenizer_config.json", added_tokens_decoder={size: {"content": "<|end|>", "special": True}})
    assert Tokenizer(Checkpoint(model).files).encode("<|end|>") == [BOS, size]


def test_a_roles_case_and_spaces_do_not_matter(read, tmp_path):
    typed = [message | {"role": f" {message['role'].title()} "} for message in CHAT]
    first, second = (read(write_lines(tmp_path / "a.jsonl", [{"messages": own}])) for own in (CHAT, typed))
    assert first == second
