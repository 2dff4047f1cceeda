"""What the tests and the interoperability checks share."""

import pytest

import quantkit


@pytest.fixture(scope="session")
def smol_int4(tmp_path_factory):
    """SmolLM2-135M by the default recipe, on few tokens to save time."""
    folder = tmp_path_factory.mktemp("real") / "smol-int4"
    quantkit.quantize("HuggingFaceTB/SmolLM2-135M-Instruct", folder, samples=8, held_out_tokens=256)
    return folder
