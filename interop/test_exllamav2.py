import json
import os
import shutil
import subprocess

import pytest

from interop.environments import CACHE, HERE, python


@pytest.mark.skipif(not shutil.which("nvcc"), reason="the exllamav2 kernel is compiled with nvcc")
def test_the_kernel_compiles_and_takes_our_tensors():
    settings = {"TORCH_CUDA_ARCH_LIST": "9.0", "TORCH_EXTENSIONS_DIR": str(CACHE / "extensions")}
    command = [python("exllamav2"), "-m", "interop.exllamav2_build"]
    done = subprocess.run(command, cwd=HERE.parent, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    make, multiply = ([own.split()[1] for own in text.partition("(")[2].split(", ")] for text in report["schemas"])
    assert [make[0], *make[6:9]] == ["q_weight", "gptq_qzeros", "gptq_scales", "gptq_g_idx"]
    assert (len(make), multiply[:3]) == (10, ["a", "b", "c"])
    assert report["groups"] == [-1, 32, 64, 128]
    assert max(report["errors"]) < 1e-3
