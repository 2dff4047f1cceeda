"""The server beside `generate`, through the openai client: `python -m benchmarks.serving CHECKPOINT`."""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil

import quantkit
from quantkit import bundle
from tests.serving import served

TOPICS = "tides", "bees", "glass", "chess", "rivers", "bread", "comets", "bridges"
TOKENS, HISTORY_TOKENS = 128, 2000


def question(topic):
    return [{"role": "user", "content": f"Write a long essay about {topic}."}]


def timed(client, messages, tokens=TOKENS):
    """The text, and the seconds to its first and its last token."""
    start, times, text = time.perf_counter(), [], ""
    asked = {"model": "any", "messages": messages, "max_tokens": tokens, "extra_body": {"ignore_eos": True}}
    for chunk in client.chat.completions.create(**asked, stream=True):
        if not chunk.choices[0].delta.role:
            times.append(time.perf_counter() - start)
            text += chunk.choices[0].delta.content or ""
    return text, times[0], times[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    model = quantkit.load(checkpoint := parser.parse_args().checkpoint)
    with served(checkpoint) as server:
        client, rates = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none"), []
        timed(client, question("nothing"), 8)
        for topic in TOPICS[:5]:
            _, first, last = timed(client, question(topic))
            direct = model.chat(question(topic), max_new_tokens=TOKENS, ignore_eos=True).decode_tokens_per_s
            rates.append(((TOKENS - 1) / (last - first), direct, TOKENS / last))
        ours, direct, alone = map(statistics.median, zip(*rates, strict=True))
        ratio = statistics.median(own[0] / own[1] for own in rates)
        print(f"One client decodes {ours:.1f} tokens/s, and generate {direct:.1f}. Median ratio: {ratio:.2f}")
        with ThreadPoolExecutor(len(TOPICS)) as clients:
            seconds = max(own[2] for own in clients.map(lambda topic: timed(client, question(topic)), TOPICS))
        together = len(TOPICS) * TOKENS / seconds
        print(f"With their prompts, eight get {together:.1f} tokens/s and one {alone:.1f}: {together / alone:.2f}x")
        history = model.tokenizer.decode(model.tokenizer.encode(bundle.HELD_OUT.read_text("utf-8"))[:HISTORY_TOKENS])
        messages = [{"role": "user", "content": f"{history}\n\nWhat is that about?"}]
        text, first, _ = timed(client, messages, 32)
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "Say it more briefly."}]
        _, second, _ = timed(client, messages, 8)
        print(f"The first turn starts after {first:.2f} s, and the second after {second:.2f} s: {first / second:.0f}x")
        print(f"The server holds {psutil.Process(server.pid).memory_info().rss / 1e9:.2f} GB.")


if __name__ == "__main__":
    main()
