"""llama.cpp's own quantizer with an importance matrix, and its result as a dense checkpoint that a yardstick reads."""

import json
import shutil
import sys
import time

import gguf
import numpy as np
from safetensors.numpy import save_file

from benchmarks.generation import output_of
from interop.environments import llama_cpp
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.tokenizer import Tokenizer
from quantkit.machine import physical_cores


def quantize(model, rows, out, kind):
    """Return the seconds and the bits per weight. The embedding and head stay in 16 bits, as the other tools' do."""
    source, tools, scratch = Checkpoint(model), llama_cpp() / "build" / "bin", rows.parent
    whole, text, matrix, result = (scratch / name for name in ("f16.gguf", "rows.txt", "imatrix.gguf", "result.gguf"))
    timing = scratch / "imatrix-seconds"
    if not timing.exists():  # one matrix serves every kind
        ids = [json.loads(line)["input_ids"] for line in rows.read_text(encoding="utf-8").splitlines()]
        text.write_text("".join(Tokenizer(source.files).backend.decode_batch(ids, False)), encoding="utf-8")
        start = time.perf_counter()
        output_of(sys.executable, llama_cpp() / "convert_hf_to_gguf.py", model, "--outfile", whole, "--outtype", "f16")
        options = "-c", len(ids[0]), "-t", physical_cores(), "--no-ppl", "--parse-special"
        output_of(tools / "llama-imatrix", "-m", whole, "-f", text, "-o", matrix, *options)
        timing.write_text(str(time.perf_counter() - start), encoding="ascii")
    start = time.perf_counter()
    kept = "--token-embedding-type", "f16", "--output-tensor-type", "f16"
    output_of(tools / "llama-quantize", "--imatrix", matrix, *kept, whole, result, kind)
    seconds = time.perf_counter() - start + float(timing.read_text(encoding="ascii"))
    return seconds, _expand(source, result, out)


def _expand(source, path, out):
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, source.blocks)
    tensors, size, count = {name: source.tensor(name) for name in source.plain}, 0, 0
    for name in source.anatomy.linears:
        tensor = stored[f"{names.get_name(name)}.weight"]
        matrix = gguf.dequantize(tensor.data, tensor.tensor_type)
        if heads := {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}.get(name.rpartition(".")[2]):
            matrix = matrix.reshape(source.config[heads], -1, 2, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)
        tensors[f"{name}.weight"] = np.ascontiguousarray(matrix, np.float16)
        size, count = size + tensor.n_bytes, count + matrix.size
    shutil.copytree(source.files.folder, out, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    return 8 * size / count
