"""Write a GPTQ checkpoint with gptqmodel."""

import contextlib
import os
import tempfile
from pathlib import Path

import job

DEFAULTS = {"bits": 4, "group_size": job.GROUP_SIZE, "sym": True, "desc_act": False, "format": "gptq"}
VARIANTS = {
    "symmetric": {},
    "act-order": {"desc_act": True, "act_group_aware": False},
    "asymmetric-v2": {"sym": False, "format": "gptq_v2"},
    "3-bit": {"bits": 3},
    "8-bit-per-channel": {"bits": 8, "group_size": -1, "act_group_aware": False},
}


def main() -> None:
    args = job.arguments(__doc__, VARIANTS)
    source, out = (str(Path(path).absolute()) for path in (args.model, args.out))

    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # on two cores its default is one, which its own loader rejects
    # gptqmodel leaves logs in the working directory.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        from gptqmodel import GPTQModel, QuantizeConfig

        config = QuantizeConfig(**DEFAULTS | VARIANTS[args.variant], device="cpu", offload_to_disk=False)
        model = GPTQModel.load(source, config)
        model.quantize(job.calibration_texts())
        model.save(out)


if __name__ == "__main__":
    main()
