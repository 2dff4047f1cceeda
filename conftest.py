"""What the tests and the interoperability checks share."""

import os

import pytest
from filelock import FileLock

import quantkit


@pytest.fixture(scope="session")
def smol_int4(tmp_path_factory):
    """SmolLM2-135M by the default recipe, on few tokens to save time."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with FileLock(shared / "smol-int4.lock"):
        if not ((folder := shared / "smol-int4") / "config.json").exists():
            quantkit.quantize("HuggingFaceTB/SmolLM2-135M-Instruct", folder, samples=8, held_out_tokens=256)
    return folder
