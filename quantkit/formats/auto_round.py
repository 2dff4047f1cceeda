"""auto-round's own config, around GPTQ tensors: version 1 if the weights are symmetric, and version 2 if not.

Its AWQ packing is read but never written: unless gptqmodel is installed too, transformers loads that as random weights.
"""

from typing import Any

import numpy as np

from quantkit.architectures.blocks import is_head
from quantkit.errors import QuantkitError
from quantkit.formats import gptq
from quantkit.formats.layout import Contents, Format, Settings
from quantkit.weights import QuantizedWeight


def packing(settings: Settings) -> str:
    """Which tensors a config stands for: `gptq`, `gptq_v2` or `awq`. Releases before April 2025 say `backend`."""
    name = str(settings.get("packing_format") or settings.get("backend") or "auto")
    name = "auto_round:auto_gptq" if name == "auto" else name
    if "awq" in name:
        return "awq"
    if "gptq" in name.replace("gptqmodel", ""):
        return "gptq"
    if name.split(":")[0] != "auto_round" or any(word in name for word in ("marlin", "llm_compressor", "fp")):
        raise QuantkitError(f"auto-round's packing {name!r} is not implemented. Use its GPTQ or AWQ export.")
    return "gptq_v2"


def obstacle(contents: Contents) -> str | None:
    if any(scheme.act_order for scheme in contents.schemes):
        return "it has no g_idx, which act-order weights need"
    return gptq.obstacle(contents)


def tensors(weight: QuantizedWeight, contents: Contents) -> dict[str, np.ndarray]:
    return {suffix: tensor for suffix, tensor in gptq.tensors(weight, contents).items() if suffix != "g_idx"}


def settings(contents: Contents) -> dict[str, Any]:
    symmetric = gptq.is_version_1(contents)
    usual = gptq.scheme_settings(contents.schemes[0]) | {"sym": symmetric}
    extra: dict[str, Any] = {name: {"bits": 16, "data_type": "float"} for name in contents.skipped}
    for name, linear in contents.packed.items():
        own = gptq.scheme_settings(linear.scheme) | {"sym": symmetric}
        if own != usual or is_head(name):
            extra[name] = own
    return {
        "quant_method": "auto-round",
        "packing_format": "auto_round:auto_gptq" if symmetric else "auto_round",
        **usual,
        "data_type": "int",
        "block_name_to_quantize": ",".join(contents.block_lists),
        **({"extra_config": extra} if extra else {}),
    }


FORMAT = Format(obstacle, tensors, settings, sidecar="quantization_config.json")
