"""The recipes and the corpus that ship with quantkit."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel holds them inside the package, a checkout beside it.
_ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent

RECIPES = _ROOT / "recipes"
CORPUS = _ROOT / "calibration" / "corpus.jsonl"
PROMPTS = _ROOT / "calibration" / "prompts.yaml"
QUESTIONS = _ROOT / "calibration" / "questions.txt"
HELD_OUT = _ROOT / "calibration" / "held-out.jsonl"
