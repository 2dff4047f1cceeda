"""Quantize a language model to int4 or int8, prove its quality, export it and generate from it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from quantkit.errors import QuantkitError

if TYPE_CHECKING:
    from quantkit.evaluation.bench import bench
    from quantkit.evaluation.evaluate import evaluate
    from quantkit.inference.loading import load
    from quantkit.server import serve
    from quantkit.workflows.calibrate import calibrate
    from quantkit.workflows.check import check
    from quantkit.workflows.export import export
    from quantkit.workflows.plan import plan
    from quantkit.workflows.quantize import quantize

__version__ = "0.3.1"
__all__ = ["QuantkitError", "bench", "calibrate", "check", "evaluate", "export", "load", "plan", "quantize", "serve"]

# Imported on first use: torch alone takes longer to import than most commands take to start.
_HOMES = {
    "bench": "evaluation.bench",
    "calibrate": "workflows.calibrate",
    "check": "workflows.check",
    "evaluate": "evaluation.evaluate",
    "export": "workflows.export",
    "load": "inference.loading",
    "plan": "workflows.plan",
    "quantize": "workflows.quantize",
    "serve": "server",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'quantkit' has no attribute {name!r}")
    return getattr(import_module(f"quantkit.{_HOMES[name]}"), name)
