"""Other tools' checkpoints in our backends, against those tools' own loaders."""

import pytest

from interop.compare import gap, ours, run, theirs
from interop.environments import python

VARIANTS = {
    "auto-round": ["symmetric", "asymmetric", "gptq", "2-bit"],
    "gptqmodel": ["symmetric", "act-order", "asymmetric-v2", "3-bit", "8-bit-per-channel"],
    "llm-compressor": ["w4a16", "w4a16-asymmetric", "w8a8", "fp8-dynamic", "fp8-block"],
}


@pytest.mark.parametrize(("tool", "variant"), [(tool, own) for tool in VARIANTS for own in VARIANTS[tool]])
def test_their_checkpoint_runs_here(shortened, tmp_path, tool, variant):
    run(python(tool), f"producers/with_{tool.replace('-', '_')}.py", shortened(), tmp_path, variant)
    tokens, logprobs = ours(tmp_path)
    loader = "gptqmodel" if variant == "gptq" else tool
    result = theirs(python(loader), "transformers", tmp_path, tokens)
    rounds_activations = "8a8" in variant or "fp8" in variant  # which magnifies any difference in arithmetic
    assert gap(result, logprobs) < (0.3 if rounds_activations else 0.02)
    assert gap(result, ours(tmp_path, "cpu")[1]) < (0.5 if rounds_activations else 0.1)
