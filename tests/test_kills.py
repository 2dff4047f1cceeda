"""Real kills, at random moments."""

import multiprocessing
import os
import random
import signal
import sys
from pathlib import Path

import pytest

import quantkit
from quantkit import QuantkitError
from quantkit.formats.checkpoint import Checkpoint
from quantkit.pipeline import driver, snapshots
from tests.test_output import Killed
from tests.tiny import contents_of, make_model

BLOCKS = 6
EVENTS = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir")


def run_until(model, out, rows, fatal, after_shards):
    """Die at the `fatal`th touch of a file in `out`, counted from when that many shards exist."""
    snapshots.LEAST_SECONDS, snapshots.MOST_SHARE = 0, 1e9
    state = {"armed": len(finished_blocks(out)) >= after_shards, "touches": 0}

    def hook(event, arguments):
        if event in (EVENTS if after_shards < BLOCKS else ["os.rename"]) and str(out) in str(arguments[0]):
            state["touches"] += state["armed"]
            if state["touches"] == fatal:
                os.kill(os.getpid(), signal.SIGKILL)

    def progress(label, done, total):
        state["armed"] |= label == "Quantizing" and done >= after_shards

    sys.addaudithook(hook)
    quantkit.quantize(model, out, calibration=rows, progress=progress)


def finished_blocks(out):
    return {path.name for path in Path(out).rglob("model-*.safetensors")}


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_twenty_kills_lose_no_block_and_leave_nothing_half_loadable(rows, tmp_path):
    model, out, chance = make_model(tmp_path / "model", num_hidden_layers=BLOCKS), tmp_path / "out", random.Random(0)
    quantkit.quantize(model, tmp_path / "whole", calibration=rows)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "transformers.models.llama.modeling_llama"])
    # The last ones fall while the output is finished and moved into place.
    moments = [(chance.randint(1, 14), kill // 2) for kill in range(2 * BLOCKS)]
    moments += [(touch + chance.randint(0, 1), BLOCKS) for touch in range(1, 17, 2)]
    done = set()
    for fatal, after_shards in moments:
        process = context.Process(target=run_until, args=(model, out, rows, fatal, after_shards))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert done <= (done := finished_blocks(out))
        try:
            Checkpoint(out)
        except QuantkitError:
            continue
        assert all((out / name).read_bytes() == data for name, data in contents_of(tmp_path / "whole").items())
    assert any(out.glob("*.safetensors"))
    assert quantkit.quantize(model, out, calibration=rows).resumed_blocks == BLOCKS
    assert contents_of(out) == contents_of(tmp_path / "whole")


def test_a_resumed_run_replays_only_the_blocks_after_its_snapshot(tiny, rows, int4, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "LEAST_SECONDS", 0)
    blocks, quantize_block = [], driver.Driver.quantize_block

    def watch(self, block, results):
        blocks.append(block)
        if blocks == [0, 1]:
            raise Killed
        return quantize_block(self, block, results)

    monkeypatch.setattr(driver.Driver, "quantize_block", watch)
    with pytest.raises(Killed):
        quantkit.quantize(tiny, tmp_path, calibration=rows, group_size=64)
    quantkit.quantize(tiny, tmp_path, calibration=rows, group_size=64)
    assert blocks == [0, 1, 1]
    assert contents_of(tmp_path) == contents_of(int4)
