import logging
import os
import shutil
import sys
from types import SimpleNamespace

import pytest
from hypothesis import settings

import quantkit
from quantkit.cli import main
from quantkit.kernels.gpu import why_no_gpu
from tests.tiny import make_model, random_tokens, write_lines

if why_no_gpu():
    os.environ["TRITON_INTERPRET"] = "1"  # read as Triton is imported
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    records = [{"input_ids": random_tokens(128, seed)} for seed in range(1, 17)]
    return write_lines(tmp_path_factory.mktemp("data") / "rows.jsonl", records)


@pytest.fixture(scope="session")
def int4(tiny, rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "int4"
    quantkit.quantize(tiny, folder, calibration=rows, group_size=64)
    return folder


@pytest.fixture
def copy_of(tmp_path):
    return lambda folder: shutil.copytree(folder, tmp_path / f"{folder.name}-copy")


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the real entry point in this process."""
    logger = logging.getLogger("quantkit")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["quantkit", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code or 0, out=out, err=err)

    return run
