"""The real loaders that fit in the test environment. `make interop` runs the others."""

import sys

import pytest

import quantkit
from interop.compare import gap, ours, theirs


@pytest.mark.parametrize("kind", ["compressed-tensors", "auto-round"])
def test_transformers_loads_our_export(smol_int4, tmp_path, kind):
    quantkit.export(smol_int4, tmp_path, kind)
    tokens, logprobs = ours(smol_int4)
    assert gap(theirs(sys.executable, "transformers", tmp_path, tokens), logprobs) < 0.02
