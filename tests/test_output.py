"""Whatever goes wrong, the output is complete or not loadable, and nothing else is lost."""

import errno
import shutil
import signal
from types import SimpleNamespace

import pytest
from safetensors import SafetensorError

import quantkit
from quantkit import QuantkitError
from quantkit.formats import writer
from quantkit.pipeline import shelf
from tests.tiny import contents_of, replace_tensors, tensors_of


class Killed(BaseException):
    pass


def die_after_one_block(label, done, total):
    if (label, done) == ("Quantizing", 1):
        raise Killed


@pytest.fixture
def interrupted(tiny, rows, copy_of, tmp_path):
    """A source, and an output whose run died after its first block."""
    model, out = shutil.copytree(tiny, tmp_path / "source" / tiny.name), tmp_path / "out"
    with pytest.raises(Killed):
        quantkit.quantize(model, out, calibration=rows, group_size=64, progress=die_after_one_block)
    return model, out


def test_an_interrupted_run_is_not_loadable_and_resumes_to_the_same_bytes(interrupted, rows, int4):
    model, out = interrupted
    with pytest.raises(QuantkitError, match="run that command again"):
        quantkit.load(out)
    assert quantkit.quantize(model, out, calibration=rows, group_size=64).resumed_blocks == 1
    assert contents_of(out) == contents_of(int4)


@pytest.mark.parametrize("change", ["bits", "data", "weight"])
def test_stale_work_is_not_reused(interrupted, rows, tmp_path, change):
    model, out = interrupted
    if change == "data":
        (rows := shutil.copyfile(rows, tmp_path / rows.name)).write_text('{"input_ids": [1, 2, 3]}', encoding="utf-8")
    if change == "weight":
        tensors = tensors_of(model)
        tensors["model.layers.0.mlp.up_proj.weight"][0, 0] = 1
        replace_tensors(model, tensors)
    result = quantkit.quantize(model, out, calibration=rows, group_size=64, bits=8 if change == "bits" else 4)
    assert result.resumed_blocks == 0


def test_a_foreign_folder_or_file_is_never_overwritten(tiny, int4, copy_of, tmp_path):
    theirs, file = copy_of(tiny), tmp_path / "theirs.gguf"
    file.write_bytes(b"GGUF and someone else's")
    with pytest.raises(QuantkitError, match="quantkit did not write it"):
        quantkit.quantize(tiny, theirs, method="rtn")
    with pytest.raises(QuantkitError, match="quantkit did not write it"):
        quantkit.export(int4, file, "gguf")
    with pytest.raises(QuantkitError, match="is the input"):
        quantkit.export(int4, int4, "awq")
    assert contents_of(theirs) == contents_of(tiny)
    assert file.read_bytes() == b"GGUF and someone else's"


def test_replacing_our_own_output_keeps_the_users_files_and_no_stale_ones(int4, copy_of):
    out = copy_of(int4)
    (out / "notes.txt").write_text("mine", encoding="utf-8")
    quantkit.export(int4, out, "awq")
    assert (out / "notes.txt").read_text(encoding="utf-8") == "mine"
    assert not (out / "quantize_config.json").exists()
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1


def test_two_runs_cannot_share_an_output(tiny, int4, tmp_path):
    refusals = []

    def intrude(label, done, total):
        if (label, done) == ("Quantizing", 1):
            with pytest.raises(QuantkitError, match="Another quantkit run") as refusal:
                quantkit.export(int4, tmp_path, "awq")
            refusals.append(refusal)

    quantkit.quantize(tiny, tmp_path, method="rtn", progress=intrude)
    assert len(refusals) == 1
    assert quantkit.check(tmp_path).format == "gptq"


def test_too_little_disk_is_refused_before_any_work(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(QuantkitError, match="MB free"):
        quantkit.quantize(tiny, tmp_path / "out", method="rtn")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["awq", "gguf"])
def test_a_failed_write_leaves_the_old_output_whole(int4, copy_of, kind):
    resource = pytest.importorskip("resource", reason="limits a file's size as POSIX does")
    out, limits = copy_of(int4), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(QuantkitError, match="Cannot write"):
            quantkit.export(int4, out, kind)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert contents_of(out) == contents_of(int4)


def test_a_disk_that_fills_up_loses_no_finished_block(tiny, tmp_path, monkeypatch):
    write = writer.write_shard

    def write_once(path, tensors):
        if any(path.parent.glob("*.safetensors")):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, tensors)

    monkeypatch.setattr(writer, "write_shard", write_once)
    with pytest.raises(QuantkitError, match="No space left on device"):
        quantkit.quantize(tiny, tmp_path, method="rtn")
    monkeypatch.undo()
    assert quantkit.quantize(tiny, tmp_path, method="rtn").resumed_blocks == 1


def test_an_edited_card_is_not_overwritten(int4, copy_of):
    (card := (out := copy_of(int4)) / "README.md").write_text("My own words", encoding="utf-8")
    with pytest.raises(QuantkitError, match=r"README\.md was edited"):
        quantkit.export(int4, out, "awq")
    assert card.read_text(encoding="utf-8") == "My own words"


def test_a_run_with_other_settings_that_is_stopped_costs_the_first_nothing(interrupted, rows, int4, caplog):
    model, out = interrupted
    with pytest.raises(Killed):
        quantkit.quantize(model, out, calibration=rows, group_size=32, progress=die_after_one_block)
    assert "unfinished run" in caplog.text
    assert quantkit.quantize(model, out, calibration=rows, group_size=64).resumed_blocks == 1
    assert contents_of(out) == contents_of(int4)


def test_a_disk_too_full_for_activations_is_explained(tiny, rows, tmp_path, monkeypatch):
    def full(*_):
        raise SafetensorError("No space left on device")

    monkeypatch.setattr(shelf, "SHELF_BYTES", 0)
    monkeypatch.setattr(shelf, "save_file", full)
    with pytest.raises(QuantkitError, match="No space left on device"):
        quantkit.quantize(tiny, tmp_path, calibration=rows)
