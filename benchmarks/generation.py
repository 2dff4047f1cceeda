"""Time the cpu backend beside llama.cpp: `python -m benchmarks.generation CHECKPOINT`.

llama.cpp is built natively and gets the same weights as Q4_0, with the Q6_K or Q8_0 head that its own quantizer gives
a Q4_0 model. The two take turns, and each figure is the median over the rounds.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import quantkit
from interop.environments import llama_cpp
from quantkit.machine import physical_cores

PASSAGE = (
    "The harbour authority met on Tuesday to discuss the condition of the north pier, which has been closed to the "
    "public since a storm in February. Engineers told the meeting that eleven of the forty timber piles would have to "
    "be replaced, and that the deck could be saved if work began before the autumn. Several fishermen objected that "
    "the closure had forced them to land their catch at the commercial quay, where fees are twice as high. The chair "
    "promised to refund the difference, and asked the treasurer to report on the cost at the next meeting. A motion "
    "to seek a heritage grant was carried by six votes to one, and the meeting closed shortly after nine o'clock."
)
PROMPTS = {
    "rewrite": f"Repeat this passage, changing only Tuesday to Friday and February to January.\n\n{PASSAGE}",
    "chat": "Suggest some ways to make a long train journey with children more enjoyable.",
}


def output_of(*command):
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, check=True).stdout


class LlamaCpp:
    def __init__(self, checkpoint, scratch, threads):
        self.tools, self.model, self.threads = llama_cpp() / "build" / "bin", scratch / "q4_0.gguf", threads
        exact = quantkit.export(checkpoint, scratch / "exact.gguf", "gguf").output
        output_of(self.tools / "llama-quantize", "--allow-requantize", exact, self.model, "Q4_0")

    def rate(self, *options):
        report = output_of(self.tools / "llama-bench", "-m", self.model, "-t", self.threads, "-o", "json", *options)
        return json.loads(report)[0]["avg_ts"]

    def batched(self):
        options = "-npp", 64, "-ntg", 64, "-npl", 8, "-c", 2048, "--output-format", "jsonl"
        report = output_of(self.tools / "llama-batched-bench", "-m", self.model, "-t", self.threads, *options)
        return json.loads(report.strip().splitlines()[-1])["speed_tg"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--threads", type=int, default=physical_cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="words that the wanted rows' names contain")
    args = parser.parse_args()

    def bench(key, batch, prompt, new):
        flags = "--batch-size", batch, "--seq-len", prompt, "--max-new-tokens", new, "--threads", args.threads
        return json.loads(output_of(sys.executable, "-m", "quantkit", "bench", args.checkpoint, "--json", *flags))[key]

    def generate(prompt, *flags):
        command = "generate", args.checkpoint, PROMPTS[prompt], "--max-new-tokens", 160, "--threads", args.threads
        return json.loads(output_of(sys.executable, "-m", "quantkit", *command, "--json", *flags))[
            "decode_tokens_per_s"
        ]

    def start_to_first_token():
        start = time.perf_counter()
        command = [sys.executable, "-m", "quantkit", "generate", args.checkpoint, "Hello", "--max-new-tokens", "2"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            process.stdout.read(1)
            return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as scratch:
        peer, decode = LlamaCpp(args.checkpoint, Path(scratch), args.threads), "decode_tokens_per_s"
        cases = {
            "Prefill, 512 tokens": (
                lambda: bench("prefill_tokens_per_s", 1, 512, 1),
                lambda: peer.rate("-p", 512, "-n", 0, "-r", 1),
            ),
            "Decode, one sequence": (lambda: bench(decode, 1, 1, 64), lambda: peer.rate("-p", 0, "-n", 64, "-r", 1)),
            "Decode, batch of 8": (lambda: bench(decode, 8, 64, 64), peer.batched),
            "Decode at 4,096 tokens": (
                lambda: bench(decode, 1, 4096, 32),
                lambda: peer.rate("-p", 0, "-n", 32, "-d", 4096, "-r", 1),
            ),
            "Rewriting a passage": (lambda: generate("rewrite"), lambda: peer.rate("-p", 0, "-n", 64, "-r", 1)),
            "Open chat, against --no-speculation": (
                lambda: generate("chat"),
                lambda: generate("chat", "--no-speculation"),
            ),
        }
        print("| Work | quantkit, tokens/s | Peer, tokens/s | Ratio |\n|---|---|---|---|")
        for name, pair in cases.items():
            if not args.only or any(word in name for word in args.only):
                rounds = [[measure() for measure in pair] for _ in range(args.rounds)]
                ours, theirs = map(statistics.median, zip(*rounds, strict=True))
                print(f"| {name} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)
    print(
        f"\nCommand start to first token: {statistics.median(start_to_first_token() for _ in range(args.rounds)):.2f} s"
    )
    print(f"Peak memory with a 512-token prompt: {bench('peak_memory_bytes', 1, 512, 16) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
