"""Write a compressed-tensors checkpoint with llm-compressor, by plain rounding."""

import job

# The preset scheme, and what to change in its weights so that they divide SmolLM2's sizes.
VARIANTS = {
    "w4a16": ("W4A16", {"group_size": job.GROUP_SIZE}),
    "w4a16-asymmetric": ("W4A16_ASYM", {"group_size": job.GROUP_SIZE}),
    "w8a8": ("W8A8", {}),
    "fp8-dynamic": ("FP8_DYNAMIC", {}),
    "fp8-block": ("FP8_BLOCK", {"block_structure": [job.GROUP_SIZE, job.GROUP_SIZE]}),
}


def main() -> None:
    args = job.arguments(__doc__, VARIANTS)

    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import AutoModelForCausalLM, AutoTokenizer

    preset, changes = VARIANTS[args.variant]
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    if scheme.input_activations and scheme.input_activations.group_size:
        scheme.input_activations.group_size = job.GROUP_SIZE

    model = AutoModelForCausalLM.from_pretrained(args.model)
    oneshot(model=model, recipe=QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    model.save_pretrained(args.out, save_compressed=True)
    AutoTokenizer.from_pretrained(args.model).save_pretrained(args.out)


if __name__ == "__main__":
    main()
