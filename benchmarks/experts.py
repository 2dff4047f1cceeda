"""Many small experts, at the width of Qwen3-30B-A3B: `python -m benchmarks.experts FOLDER`.

The weights are random, and the vocabulary is small so that the head does not hide the experts' cost.
"""

import argparse
from pathlib import Path

import quantkit
from benchmarks.true_width import write_model

CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "vocab_size": 1024,
    "dtype": "bfloat16",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--blocks", type=int, default=4)
    args = parser.parse_args()
    model, out = args.folder / "model", args.folder / "out"
    write_model(CONFIG | {"num_hidden_layers": args.blocks}, model)
    quantkit.quantize(model, out, method="rtn")
    skip = "eager", "no-kv-cache", "first-token"
    alone = quantkit.bench(out, "cpu", batch_size=1, seq_len=32, matrix=True, skip=skip)
    print(f"Decoding: {alone.matrix[0].bandwidth_share:.0%} of {alone.memory_bytes_per_s / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main()
