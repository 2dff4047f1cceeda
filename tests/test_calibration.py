import csv
import gzip
import io
import json
import tracemalloc

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quantkit
from quantkit import QuantkitError, bundle
from quantkit.calibration import sources
from quantkit.calibration.kinds import KEYS
from quantkit.calibration.rows import RowReader
from quantkit.calibration.sources import Source, sources_of
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.tokenizer import Tokenizer
from tests.tiny import BOS, TEXT, edit_json, replace_tensors, tensors_of, write_lines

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
        (b'{"body": "a"}', "line 1: It needs one of the keys .* It has: body"),
        (b'{"messages": [{"role": "robot", "content": "a"}]}', "line 1: Unknown role 'robot'"),
        (b'{"instruction": "a"}', "It has: instruction"),
        (b'[{"text": "a"}, {"text": ]', "item 2: It is not valid JSON"),
        (b'{"text": 5}', "must be a string"),
        (b'{"input_ids": [1, 320]}', "line 1 has token ids from 1 to 320"),
        (b'{"input_ids": [-1]}', "token ids from -1"),
        (b'{"input_ids": [1.5]}', "whole numbers"),
        (b'{"input_ids": []}', "no tokens"),
        (b'{"messages": [{"who": "human", "value": "a"}]}', "line 1: Message 1 needs a `role`"),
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


ASKED, ANSWER = 'Où est le "quai", là?\n\nIci; ou pas.', TEXT.strip()
TURNS = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWER}]


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": ANSWER}]},
        {"instruction": ASKED.partition("\n")[0], "input": "Ici; ou pas.", "output": ANSWER, "text": "### Instruction"},
        {"Prompt ": ASKED, "COMPLETION": ANSWER, "system": ""},
        {"prompt": TURNS[:1], "completion": TURNS[1:]},
        {"question": ASKED, "answer": ANSWER},
        {"messages": json.dumps(TURNS)},
        {
            "messages": [
                own | {"content": [{"type": "text", "text": own["content"]}], "tool_calls": None} for own in TURNS
            ]
        },
    ],
)
def test_each_layout_gives_the_tokens_of_its_conversation(read, tiny, tmp_path, record):
    expected = Tokenizer(Checkpoint(tiny).files).encode_chat(TURNS, reply=False)
    assert read(write_lines(tmp_path / "a.jsonl", [record])) == [expected]


def table(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


def test_every_kind_of_file_gives_the_same_rows(read, tmp_path):
    pairs = [(f"{ASKED} {number}", ANSWER) for number in range(9)]
    records = [{"prompt": asked, "completion": answer} for asked, answer in pairs]
    expected = read(lines := write_lines(tmp_path / "a.jsonl", records))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet", row_group_size=4)
    files = {
        "a.csv": table([("prompt", "completion"), *pairs]),
        "b.CSV": "\ufeffsep=;\r\n" + table([(" Prompt", "Completion", ""), (), *pairs, ("", "")], delimiter=";"),
        "c.tsv": table([("My chats",), ("prompt", "completion"), *pairs], delimiter="\t"),
        "d.json": "\ufeff" + json.dumps(records, indent=1),
    }
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.read_bytes()))
    for name in ("a.parquet", "a.jsonl.gz", *files):
        assert read(tmp_path / name) == expected, name


def test_a_single_column_may_hold_unquoted_commas(read, tmp_path):
    (tmp_path / "a.csv").write_text("text\nOne, two; three\n", encoding="utf-8")
    assert read(tmp_path / "a.csv") == read(write_lines(tmp_path / "a.jsonl", [{"text": "One, two; three"}]))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b"id,text\n1,a\n\n2,b, and c\n", "line 4: It has 3 cells, and the header 2"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "line 2: unexpected end of data"),
        ("a.csv", b"id,body\n1,a\n", "needs a header line"),
        ("a.csv", b"text,Text\na,b\n", "two columns named text"),
        ("a.parquet", b"PAR1", "not a whole Parquet file"),
        ("a.txt.gz", gzip.compress(TEXT.encode(), mtime=0)[:-9], "not a whole gzip file"),
    ],
)
def test_a_bad_table_or_archive_is_explained(read, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(QuantkitError, match=message):
        read(tmp_path / name)


@given(
    st.recursive(
        st.none() | st.integers(-1, 5) | st.sampled_from(["", "user", "[", "[1]", "a"]),
        lambda inner: (
            st.lists(inner, max_size=2)
            | st.dictionaries(
                st.sampled_from([*sorted(KEYS), "role", "from", "value", "tool_calls"]), inner, max_size=3
            )
        ),
    )
)
def test_any_record_gives_rows_or_a_message(tiny, tmp_path_factory, value):
    reader = RowReader(Checkpoint(tiny), 64)
    for record in (value, {"messages": [value]}, {"messages": [{"role": "assistant", "tool_calls": value}]}):
        file = write_lines(tmp_path_factory.getbasetemp() / "any.jsonl", [{"text": "a"}, record])
        try:
            assert all(row[0] == BOS for row in reader.read([file], 99)) or "input_ids" in str(record)
        except QuantkitError as error:
            assert "line 2" in str(error)


def test_a_folder_gives_its_text_files(read, tmp_path, caplog):
    (tmp_path / "src" / ".git").mkdir(parents=True)
    for name, data in {"src/a.py": b"x = 1", "b.md": b"# Tides", "src/.git/HEAD": b"no", "c.png": b"\x89\0"}.items():
        (tmp_path / name).write_bytes(data)
    assert sorted(read(tmp_path)) == sorted(read(tmp_path / "src/a.py", tmp_path / "b.md"))
    assert "c.png" in caplog.text


def test_sources_are_mixed_by_weight_and_a_data_set_is_streamed(tiny, tmp_path, monkeypatch):
    (tmp_path / "set").mkdir()
    write_lines(tmp_path / "set" / "train.jsonl", [{"messages": CHAT}] * 200)
    write_lines(tmp_path / "a.jsonl", [{"text": TEXT}] * 200)
    (mine, theirs) = sources_of([f"{tmp_path / 'a.jsonl'}=3", "UltraChat"])
    assert (theirs.place, Source.parse(str(mine))) == (sources.PRESETS["ultrachat"], mine)
    monkeypatch.chdir(tmp_path)  # `datasets` takes a folder as it takes an id
    drawn = RowReader(Checkpoint(tiny), 512).draw([mine, Source("set")], 4000)
    assert sum(len(row) for row, origin in zip(drawn.rows, drawn.origins, strict=True) if origin) == pytest.approx(
        1000, abs=90
    )
    with pytest.raises(QuantkitError, match="ID:CONFIG:SPLIT"):
        RowReader(Checkpoint(tiny), 512).draw([Source("set::test")], 99)


def test_a_large_file_is_sampled_from_all_over_in_little_memory_however_it_was_saved(read, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("quantkit.calibration.rows.LEAST_HELD_CHARACTERS", 0)
    file = write_lines(tmp_path / "a.jsonl", [{"text": f"{number} {TEXT}"} for number in range(100_000)])
    tracemalloc.start()
    rows, (_, peak) = read(file, budget=6000), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    numbers = [int(Tokenizer(Checkpoint(tiny).files).backend.decode(row).split()[0]) for row in rows[:60]]
    assert peak < file.stat().st_size / 4
    assert {number // 25_000 for number in numbers} == {0, 1, 2, 3}
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert read(file, budget=6000) == rows


def test_packing_fills_each_row_and_loses_no_token(tiny, tmp_path):
    file = write_lines(tmp_path / "a.jsonl", [{"text": f"Sample {number}."} for number in range(50)])
    apart, packed = (RowReader(Checkpoint(tiny), 64, pack).read([file], 10**6) for pack in (False, True))
    assert {len(row) for row in packed[:-1]} == {64}
    assert [own for row in packed for own in row if own != BOS] == [own for row in apart for own in row[1:]]


@pytest.mark.parametrize(("count", "text"), [(300, "calibration"), (5, "bundled")])
def test_rows_are_held_out_of_the_users_data_only_if_it_has_some_to_spare(tiny, tmp_path, cli, count, text):
    file = write_lines(
        tmp_path / "a.jsonl", [{"prompt": f"Number {number}?", "completion": TEXT} for number in range(count)]
    )
    done = cli("quantize", tiny, "-o", tmp_path / "out", "--calibration", file, "--samples", 2, "--json")
    assert json.loads(done.out)["held_out"]["text"] == text
    assert "as the model reads it: '<s>user: Number " in done.err
    assert "Number" not in "".join(
        own.read_text("utf-8") for own in (tmp_path / "out").glob("*[dn]") if "token" not in own.name
    )
    drawn = RowReader(Checkpoint(tiny), 512).draw([Source(file), Source(file)], 1024, 1024)
    assert not [row for row in drawn.spare if row in drawn.rows]


def test_the_layer_that_rounding_hurts_most_is_named(tiny, rows, tmp_path):
    skipped = ["self_attn", "layers.1"]
    worst = quantkit.quantize(tiny, tmp_path, calibration=rows, skip=skipped).held_out["worst_layers"]
    assert worst[0]["name"] == "model.layers.0.mlp"


def test_calibrate_writes_rows_that_calibration_reads_and_resumes(int4, read, tmp_path, cli):
    flags = int4, "-o", (file := tmp_path / "rows.jsonl"), "--seq-len", 32, "--json"
    first = json.loads(cli("calibrate", *flags, "--samples", 30).out)
    file.write_bytes((kept := file.read_bytes()) + kept[:30])
    second = json.loads(cli("calibrate", *flags, "--samples", 200).out)
    assert (second["resumed"], file.read_bytes()[: len(kept)]) == (first["rows"], kept)
    assert first["tokens"] >= 30 * 32 and second["tokens"] >= 200 * 32
    assert len(set(file.read_bytes().splitlines())) == second["rows"] == len(read(file, seq_len=8192))
    assert "Choose another -o" in cli("calibrate", *flags, "--seed", 1).err


def test_calibrate_does_not_take_another_tunings_rows_or_a_broken_line_for_its_own(int4, copy_of, tmp_path, cli):
    flags = "-o", (file := tmp_path / "rows.jsonl"), "--seq-len", 16, "--samples", 2
    assert cli("calibrate", int4, *flags).status == 0
    replace_tensors(tuned := copy_of(int4), {name: own[::-1] for name, own in tensors_of(int4).items()})
    assert "Choose another -o" in cli("calibrate", tuned, *flags).err
    file.write_bytes(broken := file.read_bytes().replace(b"}\n", b"\n"))
    assert "Line 1 " in cli("calibrate", int4, *flags).err
    assert file.read_bytes() == broken


def test_input_ids_under_another_spelling_are_used_as_given(read, tmp_path):
    assert read(write_lines(tmp_path / "a.jsonl", [{"Input IDs": list(range(99))}]), seq_len=8) == [list(range(99))]
