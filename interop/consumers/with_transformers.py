"""Score a request with transformers, which hands the checkpoint to whichever backend the environment has."""

import protocol

PACKAGES = ["torch", "transformers", "optimum", "gptqmodel", "compressed-tensors", "auto-round"]


def main() -> None:
    parser = protocol.parser(__doc__)
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float16")
    args = parser.parse_args()

    import torch
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        args.checkpoint, device_map="cpu", dtype=getattr(torch, args.dtype), output_loading_info=True
    )
    # transformers only warns about these, and would go on with random weights.
    if problems := {kind: sorted(entries)[:8] for kind, entries in report.items() if entries}:
        raise SystemExit(f"the checkpoint does not match the model: {problems}")

    input_ids = args.request["input_ids"]
    with torch.no_grad():
        logits = model(torch.tensor([input_ids])).logits[0]
    protocol.write_result(args.result, protocol.next_token_logprobs(logits, input_ids), protocol.installed(PACKAGES))


if __name__ == "__main__":
    main()
