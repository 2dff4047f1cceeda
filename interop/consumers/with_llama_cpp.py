"""Score a request with llama.cpp, and add `input_ids`: how the GGUF file's own tokenizer splits the text."""

import os

import protocol


def main() -> None:
    args = protocol.parser(__doc__).parse_args()

    import llama_cpp

    input_ids, threads = args.request["input_ids"], os.cpu_count()
    model = llama_cpp.Llama(
        args.checkpoint, n_ctx=len(input_ids), logits_all=True, n_threads=threads, n_threads_batch=threads
    )
    model.eval(input_ids)
    rows = model.logits_to_logprobs(model.scores[: len(input_ids)])
    logprobs = [float(rows[position, token]) for position, token in enumerate(input_ids[1:])]
    own_ids = model.tokenize(args.request["text"].encode(), add_bos=False, special=True)
    protocol.write_result(args.result, logprobs, {"llama-cpp-python": llama_cpp.__version__}, input_ids=own_ids)


if __name__ == "__main__":
    main()
