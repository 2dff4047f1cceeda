"""Compile each Triton kernel, with the arguments that a 70B gives it, for GPUs that need not be here."""

import json
import re
import subprocess
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from quantkit.kernels.gpu.activations import Norm, activated
from quantkit.kernels.gpu.attention import Attention
from quantkit.kernels.gpu.matmul import Packed
from quantkit.kernels.gpu.rounding import round_group


def launch_all(dtype, plain):
    """`plain` is a Llama. Otherwise every option is on."""

    def empty(*shape, dtype=torch.float32, optional=False):
        return None if optional and plain else torch.empty(shape, dtype=dtype)

    bits, block, width = (4, 128, 8192) if plain else (8, 32, 2176)
    words, grid = empty(64, width * bits // 32, dtype=torch.int32), (64, width // block)
    zeros = empty(*grid, dtype=torch.uint8, optional=True)
    packed = Packed(words, empty(*grid, dtype=torch.float16), zeros, bits, block, width)
    packed.one_by_one(empty(1, width, dtype=dtype), 64, empty(1, dtype=torch.int64, optional=True))
    packed(empty(8, width, dtype=dtype))
    packed.expanded(dtype, torch_tiles=plain)
    Norm(empty(width), empty(width, optional=True), 1e-5)(empty(1, width), dtype, empty(1, width, dtype=dtype))
    activated(empty(1, width, dtype=dtype), gelu=not plain, gated=plain)
    cache = empty(2, 8, 2, 64, 128, dtype=dtype if plain else torch.int8)
    tensors = empty(2, 8, 2, 64, optional=True), empty(2, 128, optional=True), empty(512, 2, 64)
    attention = Attention(64, cache, *tensors, empty(512, optional=True), not plain, 1e-5, 0.1, 9.0 * (not plain), 9, 9)
    for rows in (1, 32):
        attention(empty(rows, 80 * 128, dtype=dtype), empty(99, dtype=torch.int32))
    round_group(empty(8, block), empty(block, block), empty(8, 32), empty(8, 32), 2**bits - 1)


def described(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, spilled = (int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK"))
    sizes = {"shared": kernel.metadata.shared, "registers": registers, "spilled": spilled}
    return {"name": kernel.name, "arch": kernel.metadata.target.arch, **sizes}


def compile_all():
    kernels, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *given, warmup, **named: kernels.append(run(*given, warmup=True, **named))
    for arch, dtype, plain in ((80, torch.bfloat16, True), (90, torch.bfloat16, True), (90, torch.float16, False)):
        target = GPUTarget("cuda", arch, 32)
        driver = SimpleNamespace(
            get_current_device=lambda arch=arch: arch,
            get_current_stream=lambda _: 0,
            get_current_target=lambda target=target: target,
        )
        triton.runtime.driver.set_active(driver)
        launch_all(dtype, plain)
    return kernels


if __name__ == "__main__":
    print(json.dumps(list(map(described, compile_all()))))
