"""Score a request with auto-gptq's own loader and its plain torch kernel."""

import protocol


def main() -> None:
    args = protocol.parser(__doc__).parse_args()

    import torch
    from auto_gptq import AutoGPTQForCausalLM

    model = AutoGPTQForCausalLM.from_quantized(
        args.checkpoint, device="cpu", torch_dtype=torch.float32, disable_exllama=True, disable_exllamav2=True
    )
    input_ids = args.request["input_ids"]
    with torch.no_grad():
        logits = model(torch.tensor([input_ids])).logits[0]
    versions = protocol.installed(["torch", "transformers", "accelerate", "auto-gptq"])
    protocol.write_result(args.result, protocol.next_token_logprobs(logits, input_ids), versions)


if __name__ == "__main__":
    main()
