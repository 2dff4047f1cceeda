"""The exllamav2 kernel, compiled on first use from the sources that gptqmodel ships."""

import logging
import os
import re
import shutil
import subprocess
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.weights import PER_CHANNEL, QuantizedWeight, Scheme, pack

log = logging.getLogger(__name__)

SOURCES = "ext_gptq.cpp", "cuda/q_matrix.cu", "cuda/q_gemm.cu"
LARGEST_SUM, LARGEST_INPUT = 2.0**15, 256.0  # that stay inside float16, in which it also adds


def obstacle(scheme: Scheme, rows: int, columns: int) -> str | None:
    if (scheme.number, scheme.bits) != ("int", 4) or scheme.group_size not in (PER_CHANNEL, 32, 64, 128):
        return f"it takes int4 in groups of 32, 64 or 128 or per channel, not {scheme}"
    return f"it takes sizes that 32 divides, not {rows} by {columns}" if rows % 32 or columns % 32 else None


@cache
def operators() -> Any:
    """gptqmodel itself is not imported: that takes seconds, and needs a later torch than its kernel does."""
    from torch.utils import cpp_extension

    if not hasattr(torch.ops.gptqmodel_exllamav2, "make_q_matrix"):
        package = find_spec("gptqmodel_ext")
        assert package and package.submodule_search_locations
        root = Path(next(iter(package.submodule_search_locations)), "exllamav2")
        # A toolkit may lack the headers of cuBLAS and cuSPARSE, which torch's wheels bring.
        spare = [f"-idirafter{own}" for own in Path(torch.__file__).parents[1].glob("nvidia/*/include")]
        if not shutil.which("ninja"):  # it lies in an environment that is not activated
            os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
        # torch looks for the toolkit above nvcc, which is wrong where that is a link or a wrapper.
        asked = [shutil.which("nvcc", path=Path(cpp_extension.CUDA_HOME or "", "bin")) or "nvcc", "--dryrun", "any.cu"]
        if top := re.search(r"TOP=(.*)", subprocess.run(asked, capture_output=True, text=True).stderr):
            cpp_extension.CUDA_HOME = (
                top[1].strip() if Path(top[1].strip(), "bin").is_dir() else cpp_extension.CUDA_HOME
            )
        log.info("Loading the exllamav2 kernel. The first time, compiling it takes a few minutes.")
        try:
            cpp_extension.load(
                "quantkit_exllamav2",
                [str(root / name) for name in SOURCES],
                extra_cflags=["-O2", *spare],
                extra_cuda_cflags=["-O2", *(f"-Xcompiler={own}" for own in spare)],
                extra_ldflags=["cublas.lib"] * (os.name == "nt"),
                extra_include_paths=[str(root)],
                is_python_module=False,
            )
        except (RuntimeError, OSError) as error:
            raise QuantkitError(
                f"The exllamav2 kernel did not compile. It needs the nvcc of CUDA {torch.version.cuda}, and --backend "
                f"cuda needs none. The compiler said: {str(error)[-1500:]}"
            ) from error
    return torch.ops.gptqmodel_exllamav2


def tensors_of(weight: QuantizedWeight) -> list[np.ndarray]:
    """qweight, qzeros and scales. It takes zero points as they are, not less one as GPTQ's first format has them."""
    arrays = weight.words.T, pack(weight.zero_points().T, 4), weight.scales.T.astype(np.float16)
    return [np.ascontiguousarray(own) for own in arrays]


def safe_peak(weight: QuantizedWeight) -> float:
    """The largest input for which no sum can leave float16's range."""
    scales, width = np.abs(weight.scales.astype(np.float32)), weight.scheme.group_width(weight.shape[1])
    return min(LARGEST_INPUT, LARGEST_SUM / max(float(scales.sum(1).max()) * weight.scheme.top * width, 1))


class ExllamaV2:
    def __init__(self, weight: QuantizedWeight, scratch: Tensor) -> None:
        """`scratch` is float16 with room for the whole matrix, which it expands there for more than 50 rows."""
        self.outputs, self.peak, self.multiply = weight.shape[0], safe_peak(weight), operators().gemm_half_q_half
        # The handle points into these, and it reorders the words where they lie.
        self.tensors = [*(torch.tensor(own, device=scratch.device) for own in tensors_of(weight)), scratch]
        words, zeros, scales, _ = self.tensors
        self.handle = operators().make_q_matrix(words, None, None, None, None, None, zeros, scales, None, scratch)

    def __call__(self, x: Tensor) -> Tensor:
        factors = torch.linalg.vector_norm(x, torch.inf, 1, True, dtype=torch.float32).clamp_min_(1e-20) / self.peak
        out = x.new_empty(len(x), self.outputs, dtype=torch.float16)
        self.multiply((x / factors).half().contiguous(), self.handle, out)
        return (out * factors).to(x.dtype)
