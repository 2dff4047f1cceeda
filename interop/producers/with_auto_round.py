"""Write a checkpoint with auto-round, by plain rounding."""

import shutil
import tempfile
from pathlib import Path

import job

# The export format, and the scheme.
VARIANTS = {
    "symmetric": ("auto_round", {"bits": 4, "sym": True}),
    "asymmetric": ("auto_round", {"bits": 4, "sym": False}),
    "gptq": ("auto_gptq", {"bits": 4, "sym": True}),
    "2-bit": ("auto_round", {"bits": 2, "sym": True}),
}


def main() -> None:
    args = job.arguments(__doc__, VARIANTS)

    from auto_round import AutoRound

    export_format, scheme = VARIANTS[args.variant]
    quantizer = AutoRound(
        args.model, group_size=job.GROUP_SIZE, iters=0, disable_opt_rtn=True, device_map="cpu", **scheme
    )
    # auto-round picks a name of its own for a folder below the one that it is given.
    with tempfile.TemporaryDirectory() as scratch:
        quantizer.quantize_and_save(scratch, format=export_format)
        (config,) = Path(scratch).rglob("config.json")
        shutil.copytree(config.parent, args.out, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
