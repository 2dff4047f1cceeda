"""Time the cpu backend beside its peers: `python -m benchmarks.generation CHECKPOINT [--original MODEL]`.

llama.cpp is built natively and gets the same weights as Q4_0, with the Q6_K or Q8_0 head that its own quantizer gives
a Q4_0 model. auto-round gets them in its own format. OpenVINO rounds the original itself, to symmetric int4 in groups
of 128. We and a peer take turns, and each figure is the median over the rounds.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cache, cached_property
from pathlib import Path

import quantkit
from interop.environments import llama_cpp, llama_cpp_avx2, python
from quantkit.machine import physical_cores

PASSAGE = (
    "The harbour authority met on Tuesday to discuss the condition of the north pier, which has been closed to the "
    "public since a storm in February. Engineers told the meeting that eleven of the forty timber piles would have to "
    "be replaced, and that the deck could be saved if work began before the autumn. Several fishermen objected that "
    "the closure had forced them to land their catch at the commercial quay, where fees are twice as high. The chair "
    "promised to refund the difference, and asked the treasurer to report on the cost at the next meeting. A motion "
    "to seek a heritage grant was carried by six votes to one, and the meeting closed shortly after nine o'clock."
)
REWRITE = f"Repeat this passage, changing only Tuesday to Friday and February to January.\n\n{PASSAGE}"
OPEN_CHAT = (
    "Suggest some ways to make a long train journey with children more enjoyable.",
    "Write a short story about a clockmaker who loses his sense of time.",
    "Why do some metals rust while others do not?",
)
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2"}
PREFILL, DECODE = "prefill_tokens_per_s", "decode_tokens_per_s"


def output_of(*command, env=None):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | (env or {}))
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr[-4000:]}")
    return done.stdout


class Peers:
    def __init__(self, checkpoint, original, scratch, threads):
        self.checkpoint, self.original, self.scratch, self.threads = checkpoint, original, scratch, threads
        self.tools = llama_cpp() / "build" / "bin"

    @cached_property
    def gguf(self):
        if not (path := self.scratch / "q4_0.gguf").exists():
            exact = quantkit.export(self.checkpoint, self.scratch / "exact.gguf", "gguf").output
            output_of(self.tools / "llama-quantize", "--allow-requantize", exact, path, "Q4_0")
        return path

    def llama_cpp(self, prompt, new, depth=0, avx2=False):
        options = "-m", self.gguf, "-t", self.threads, "-o", "json", "-r", 1, "-p", prompt, "-n", new, "-d", depth
        env = {"LD_LIBRARY_PATH": str(llama_cpp_avx2())} if avx2 else None
        return json.loads(output_of(self.tools / "llama-bench", *options, env=env))[0]["avg_ts"]

    def batched(self):
        options = "-npp", 64, "-ntg", 64, "-npl", 8, "-c", 2048, "--output-format", "jsonl"
        report = output_of(self.tools / "llama-batched-bench", "-m", self.gguf, "-t", self.threads, *options)
        return json.loads(report.strip().splitlines()[-1])["speed_tg"]

    def other(self, name):
        """The prefill and decode rates of OpenVINO or auto-round."""
        if not (folder := self.scratch / name).exists():
            if name == "openvino":
                task = "--task", "text-generation-with-past", "--model", self.original
                scheme = "--weight-format", "int4", "--sym", "--ratio", 1.0, "--group-size", 128
                output_of(python(name).with_name("optimum-cli"), "export", "openvino", *task, *scheme, folder)
            else:
                quantkit.export(self.checkpoint, folder, name)
        script = Path(__file__).parent / "peers" / f"generate_with_{name.replace('-', '_')}.py"
        return json.loads(output_of(python(name), script, folder, self.threads).splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--original", help="its unquantized model, without which OpenVINO is left out")
    parser.add_argument("--threads", type=int, default=physical_cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="words that the wanted rows' names contain")
    parser.add_argument("--keep", type=Path, help="a folder for the peers' models, which later runs reuse")
    args = parser.parse_args()

    def ours(command, *flags, env=None):
        words = command, args.checkpoint, "--json", "--threads", args.threads, *flags
        return json.loads(output_of(sys.executable, "-m", "quantkit", *words, env=env))

    def bench(batch, prompt, new, *flags, env=None):
        return ours("bench", "--batch-size", batch, "--seq-len", prompt, "--max-new-tokens", new, *flags, env=env)

    def generate(prompt, *flags):
        return ours("generate", prompt, "--max-new-tokens", 160, *flags)[DECODE]

    def start_to_first_token():
        start = time.perf_counter()
        command = [sys.executable, "-m", "quantkit", "generate", args.checkpoint, "Hello", "--max-new-tokens", "2"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            process.stdout.read(1)
            return time.perf_counter() - start

    def bandwidth_share():
        flags = "--matrix", "--skip", "eager", "--skip", "no-kv-cache", "--skip", "first-token"
        return bench(1, 1, 64, *flags)["matrix"][0]["bandwidth_share"]

    def wanted(name):
        return not args.only or any(word in name for word in args.only)

    with tempfile.TemporaryDirectory() as scratch:
        peers = Peers(args.checkpoint, args.original, args.keep or Path(scratch), args.threads)
        # One run gives both of a round's rates.
        other, both = cache(lambda name, _: peers.other(name)), cache(lambda _: bench(1, 512, 32))
        cases = {
            "llama.cpp: prefill, 512 tokens": lambda n: (both(n)[PREFILL], peers.llama_cpp(512, 0)),
            "llama.cpp: prefill, 7,000 tokens": lambda _: (bench(1, 7000, 1)[PREFILL], peers.llama_cpp(7000, 0)),
            "llama.cpp: decode, one sequence": lambda _: (bench(1, 1, 64)[DECODE], peers.llama_cpp(0, 64)),
            "llama.cpp: decode, batch of 8": lambda _: (bench(8, 64, 64)[DECODE], peers.batched()),
            "llama.cpp: decode at 4,096 tokens": lambda _: (bench(1, 4096, 32)[DECODE], peers.llama_cpp(0, 32, 4096)),
            "llama.cpp: rewriting a passage": lambda _: (generate(REWRITE), peers.llama_cpp(0, 64)),
            "AVX2 only: prefill, 512 tokens": lambda _: (
                bench(1, 512, 1, env=AVX2)[PREFILL],
                peers.llama_cpp(512, 0, avx2=True),
            ),
            "AVX2 only: decode": lambda _: (bench(1, 1, 64, env=AVX2)[DECODE], peers.llama_cpp(0, 64, avx2=True)),
            "--no-speculation: open chat": lambda n: tuple(
                generate(OPEN_CHAT[n % len(OPEN_CHAT)], *flags) for flags in ([], ["--no-speculation"])
            ),
        }
        for name in ["openvino"] * bool(args.original) + ["auto-round"]:
            cases[f"{name}: prefill, 512 tokens"] = lambda n, name=name: (both(n)[PREFILL], other(name, n)[0])
            cases[f"{name}: decode after them"] = lambda n, name=name: (both(n)[DECODE], other(name, n)[1])
        print("| Peer and work | quantkit, tokens/s | Peer, tokens/s | Ratio |\n|---|---|---|---|")
        for name in filter(wanted, cases):
            own, theirs = map(statistics.median, zip(*map(cases[name], range(args.rounds)), strict=True))
            print(f"| {name} | {own:.1f} | {theirs:.2f} | {own / theirs:.2f} |", flush=True)
    figures = {
        "Command start to first token, seconds": start_to_first_token,
        "Share of memory bandwidth in decoding": bandwidth_share,
        "Peak memory with a 512-token prompt, GB": lambda: both(0)["peak_memory_bytes"] / 1e9,
    }
    for name in filter(wanted, figures):
        print(f"{name}: {statistics.median(figures[name]() for _ in range(args.rounds)):.2f}")


if __name__ == "__main__":
    main()
