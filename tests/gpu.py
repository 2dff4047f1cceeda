"""Without a GPU the Triton kernels run under Triton's interpreter, on the CPU's tensors."""

import pytest
import torch

from quantkit.formats.checkpoint import Checkpoint
from quantkit.inference.runner import Runner
from quantkit.kernels.gpu import why_no_gpu

pytest.importorskip("triton", reason="Triton has no build for this platform")

from quantkit.backends.gpu import open_placed
from quantkit.backends.gpu_linears import GpuLinears

NO_GPU = why_no_gpu()
DEVICE = torch.device("cpu") if NO_GPU else torch.device("cuda", 0)
DTYPES = [torch.float16] + [torch.bfloat16] * (not NO_GPU)  # the interpreter has no arithmetic for bfloat16


def gpu_runner(folder, dtype=torch.float16, kv_bits=16, stages=1, fuse=True):
    checkpoint = Checkpoint(folder)
    each = checkpoint.blocks // stages
    placed = [(GpuLinears(DEVICE, dtype), range(first, first + each)) for first in range(0, checkpoint.blocks, each)]
    return Runner(open_placed(checkpoint, "cuda", placed, kv_bits, fuse))
