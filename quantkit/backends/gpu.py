"""The cuda and exllamav2 backends: what they can run, and on which GPUs."""

import gc
from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from quantkit.architectures.blocks import block_of
from quantkit.architectures.llama_shape import why_not_llama_shaped
from quantkit.architectures.modules import computing_on
from quantkit.backends.base import CACHE_SHARE, Backend
from quantkit.backends.footprint import Footprint
from quantkit.backends.gpu_linears import GpuLinears
from quantkit.backends.gpu_step import GpuBackend
from quantkit.errors import gigabytes
from quantkit.formats.checkpoint import Checkpoint
from quantkit.kernels import gpu
from quantkit.kernels.gpu import exllamav2

LEAST_SPARE = 2**29  # bytes on each GPU for activations and a first KV cache, besides room to repack and expand


def block_sizes(checkpoint: Checkpoint) -> list[int]:
    """Bytes on a GPU. The head counts with the last block, and the embedding stays in its file."""
    sizes, model, packed = Counter[int](), checkpoint.anatomy, checkpoint.contents.widened().packed
    for name in [*model.linears, *model.routers, model.head]:
        scheme, block = packed[name].scheme if name in packed else None, block_of(name)
        bits = 16.0
        if scheme and scheme.has_kernel:
            bits = scheme.bits + (16 if scheme.symmetric else 24) / min(scheme.group_width(128), 512 // scheme.bits)
        sizes[checkpoint.blocks - 1 if block is None else block] += int(
            np.prod(checkpoint.linear_shape(name)) * bits / 8
        )
    return [sizes[block] for block in range(checkpoint.blocks)]


def placement(sizes: list[int], rooms: Mapping[int, int]) -> dict[int, range] | None:
    """Each GPU's blocks: all on the emptiest if they fit, else in proportion to room, so that each has a cache."""
    if sum(sizes) <= rooms[emptiest := max(rooms, key=rooms.__getitem__)]:
        return {emptiest: range(len(sizes))}
    if sum(sizes) > sum(rooms.values()):
        return None
    from accelerate import infer_auto_device_map

    outline = nn.Sequential(*(nn.Embedding(size, 1, device="meta", dtype=torch.float16) for size in sizes))
    share = sum(sizes) / sum(rooms.values())
    # It counts two bytes for each of ours, and keeps a block's room free on the first GPU.
    limits: dict[int | str, int | str] = {
        index: 2 * (min(int(share * room) + max(sizes), room) + max(sizes) * (index == min(rooms)))
        for index, room in rooms.items()
    }
    places = list(infer_auto_device_map(outline, limits, ["Embedding"], clean_result=False).values())
    if not set(places) <= set(rooms):
        return None
    return {index: range(first := places.index(index), first + places.count(index)) for index in dict.fromkeys(places)}


def _largest(checkpoint: Checkpoint) -> int:
    return max((own.rows * own.columns for own in checkpoint.contents.packed.values()), default=0)


def _room(checkpoint: Checkpoint, index: int) -> int:
    """A long prompt expands two linears side by side to 16 bits. A stack of experts is there twice as it loads."""
    routed = next((own.routed for own in checkpoint.anatomy.branches if own.routed), None)
    stack = 2 * routed.count * routed.width * checkpoint.anatomy.size("hidden_size") if routed else 0
    return max(0, gpu.memory(torch.device("cuda", index))[0] - max(6 * _largest(checkpoint), stack) - LEAST_SPARE)


def _placed(checkpoint: Checkpoint) -> dict[int, range] | None:
    gc.collect()  # a backend that was dropped may still hold its weights
    rooms = {index: _room(checkpoint, index) for index in range(torch.cuda.device_count())}
    return placement(block_sizes(checkpoint), rooms)


def obstacle(checkpoint: Checkpoint, name: str, fuse: bool) -> str | None:
    checkpoint.require_complete()
    packed = checkpoint.contents.widened().packed
    if name == "exllamav2":
        reasons = (exllamav2.obstacle(own.scheme, own.rows, own.columns) for own in packed.values())
        if reason := next(filter(None, reasons), None if packed else "this model is not quantized"):
            return reason
    placed, size = _placed(checkpoint), gigabytes(sum(block_sizes(checkpoint)))
    if placed is None:
        room = sum(_room(checkpoint, index) for index in range(torch.cuda.device_count()))
        return f"the weights take {size}, and the GPUs have room for {gigabytes(room)}"
    if len(placed) > 1 and (reason := why_not_llama_shaped(checkpoint.anatomy) if fuse else "as asked"):
        return f"the weights take {size}, more than one GPU holds, and only a fused step uses several ({reason})"
    return None


def open_gpu(checkpoint: Checkpoint, name: str, kv_bits: int, fuse: bool) -> Backend:
    settings = checkpoint.config | checkpoint.anatomy.settings
    # Gemma's activations overflow float16, whatever its quantizer wrote.
    half = (
        settings.get("dtype") or settings.get("torch_dtype")
    ) == "float16" and "gemma" not in checkpoint.anatomy.kind
    dtype = torch.float16 if half else torch.bfloat16
    scratch = _largest(checkpoint) * (name == "exllamav2")
    placed = [
        (GpuLinears(torch.device("cuda", index), dtype, scratch), own)
        for index, own in (_placed(checkpoint) or {}).items()
    ]
    backend = open_placed(checkpoint, name, placed, kv_bits, fuse)
    # Growing the cache holds one block's twice.
    shares = [(_room(checkpoint, own.device.index), (len(blocks) + 1) / checkpoint.blocks) for own, blocks in placed]
    backend.most_pages = min(int((CACHE_SHARE * room + LEAST_SPARE / 2) / share) for room, share in shares) // (
        backend.page_bytes
    )
    return backend


def open_placed(
    checkpoint: Checkpoint, name: str, placed: list[tuple[GpuLinears, range]], kv_bits: int, fuse: bool
) -> Backend:
    read, linears = Footprint.stored(checkpoint.anatomy, checkpoint.tensors, narrow=False).read, placed[0][0]
    if (reason := why_not_llama_shaped(checkpoint.anatomy) if fuse else "as asked") is None:
        backend: Backend = GpuBackend(name, checkpoint, placed, kv_bits, read)
    else:
        from quantkit.backends.modular import ModularBackend
        from quantkit.backends.network import Network

        with computing_on(linears.device):
            kernel = f"in transformers' modules ({reason})"
            backend = ModularBackend(
                name, kernel, Network(checkpoint), lambda _, *own: linears.module(*own), read, kv_bits, None
            )
    kernels = sorted({kernel for own, _ in placed for kernel in own.kernels}) or ["cuBLAS"]
    backend.kernel = f"{' and '.join(kernels)}, {str(linears.dtype).removeprefix('torch.')}, {backend.kernel}"
    return backend
