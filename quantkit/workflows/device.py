"""Where quantizing computes."""

import logging
import re
from typing import TYPE_CHECKING

from quantkit.errors import QuantkitError, gigabytes, require_choice
from quantkit.kernels import gpu
from quantkit.pipeline.budgets import GPU_WORKING_SHARE
from quantkit.team import Team
from quantkit.workflows.forecast import Forecast

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)


def require_device(name: str) -> None:
    require_choice("device", re.sub(r"^cuda:[0-9]{1,2}$", "cuda", name), ("auto", "cpu", "cuda"))
    if name.startswith("cuda") and (reason := gpu.why_no_gpu()):
        raise QuantkitError(f"--device {name} cannot be used: {reason}. Or pass --device cpu.")


def chosen_device(name: str, forecast: Forecast, team: Team) -> "torch.device":
    """Under torchrun, each of a machine's processes takes a GPU of its own."""
    import torch

    reason = gpu.NO_GPU if name == "cpu" else gpu.why_no_gpu()
    if not reason:
        count = torch.cuda.device_count()
        device = torch.device("cuda", int(name.partition(":")[2] or team.rank % team.neighbours % count))
        if device.index >= count:
            raise QuantkitError(f"There is no {name}. The GPUs here are cuda:0 to cuda:{count - 1}.")
        free, total = gpu.memory(device)
        if forecast.working_bytes <= min(free, GPU_WORKING_SHARE * total):
            log.info(f"Computing on {device}, {torch.cuda.get_device_name(device)}.")
            return device
        needed = gigabytes(forecast.working_bytes / GPU_WORKING_SHARE)
        reason = f"it needs a GPU of {needed} with half of that free, and {device} has {gigabytes(free)} free"
        if name != "auto":
            raise QuantkitError(f"--device {name} cannot be used: {reason}. Or pass --device cpu.")
    if reason != gpu.NO_GPU:
        log.warning(f"Computing on the CPU, since cuda cannot be used: {reason}.")
    return torch.device("cpu")
