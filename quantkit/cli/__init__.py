"""The command line: it parses, calls the Python API and prints. Heavy imports wait until a command runs."""

import atexit
import gc
import logging
import os
import sys
import warnings

import typer

from quantkit import __version__
from quantkit.cli import compare, convert, forecast, measure, run, talk
from quantkit.cli.common import printable
from quantkit.errors import QuantkitError

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (
    convert.quantize,
    run.generate,
    talk.chat,
    talk.serve,
    convert.export,
    convert.check,
    forecast.plan,
    measure.bench,
):
    app.command()(command)
app.command("eval")(compare.evaluate)
app.command()(measure.backends)
app.command()(run.calibrate)
app.command()(convert.recipes)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"quantkit {__version__}")
        raise typer.Exit


@app.callback()
def root(version: bool = typer.Option(False, "--version", callback=_print_version, help="Show the version.")) -> None:
    """Quantize a language model to int4 or int8, prove its quality, export it and generate from it."""


class _Remarks(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(self.format(record)), file=sys.stderr)  # looked up each time, since a progress bar replaces it


def main() -> None:
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    warnings.simplefilter("ignore")
    atexit.register(gc.freeze)  # or the exit spends half a second looking through torch's objects for garbage
    for library in ("TRANSFORMERS", "HF_HUB"):
        os.environ.setdefault(f"{library}_VERBOSITY", "error")
    logging.getLogger().addHandler(logging.NullHandler())
    logger = logging.getLogger("quantkit")
    logger.handlers, logger.propagate = [_Remarks()], False
    logger.setLevel(logging.INFO)
    try:
        app(prog_name="quantkit")
    except (QuantkitError, OSError) as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(2)
