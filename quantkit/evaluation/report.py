"""An evaluation as one HTML file, with no script and nothing to fetch."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from quantkit.errors import QuantkitError
from quantkit.evaluation.haystack import TASKS
from quantkit.evaluation.recall import accuracies
from quantkit.evaluation.results import Evaluation
from quantkit.formats.files import Location, user_path

OPENING = "<!doctype html><!-- quantkit eval -->"


def require_report_path(location: Location) -> Path:
    """Before the work, which may take hours."""
    path = user_path(location)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(OPENING)) not in (OPENING.encode(), b""):
                raise QuantkitError(f"{path} is not an earlier report. Choose another --report, or remove that file.")
    return path


def write_report(path: Path, result: Evaluation, checkpoint: str, original: str, kv_bits: int) -> None:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined
    )
    page = environment.get_template("report.html").render(
        vars(result), checkpoint=checkpoint, original=original, kv_bits=kv_bits, tasks=TASKS, accuracies=accuracies
    )
    path.write_text(OPENING + page, encoding="utf-8")
