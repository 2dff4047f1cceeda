"""Where a checkpoint came from and how good it is, as a manifest and a model card. Neither holds a path or any data."""

import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml

from quantkit.formats.files import HUB_ID, Files
from quantkit.formats.layout import Contents
from quantkit.formats.output import MANIFEST

CARD = "README.md"
INHERITED = ("license", "license_name", "license_link", "language")
# PyYAML lets through what its constructors raise, as for the date 2025-13-01 or `!!int x`.
YAML_FAILURES = (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError)


@dataclass(frozen=True)
class Provenance:
    base_model: str
    base_on_hub: bool = False
    recipe: dict[str, Any] | None = None  # None where another tool quantized the model
    calibration_tokens: int = 0
    calibration_digests: list[str] = field(default_factory=list)  # so that `eval` can tell a calibration file
    quality: dict[str, Any] | None = None

    @classmethod
    def of(cls, checkpoint: Files) -> "Provenance":
        manifest = checkpoint.json(MANIFEST)
        if manifest.get("base_model"):
            return cls(**{own.name: manifest[own.name] for own in fields(cls) if manifest.get(own.name) is not None})
        base = front_matter(checkpoint).get("base_model")
        base = base[0] if isinstance(base, list) and base else base
        if isinstance(base, str) and HUB_ID.fullmatch(base):
            return cls(base, base_on_hub=True)
        return cls(checkpoint.name, base_on_hub=checkpoint.public_id is not None)

    def manifest(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def quality_statement(self) -> str:
        if self.quality is None:
            return "Not measured."
        own = self.quality.get("text") == "calibration"
        text = "samples held out of the calibration data" if own else "quantkit's model-generated held-out text"
        return (
            f"Mean KL divergence from the original is {self.quality['kl']:.4f} nats per token, and the two agree on "
            f"the likeliest token {self.quality['top1_agreement']:.1%} of the time, over {self.quality['tokens']:,} "
            f"tokens of {text}."
        )


def front_matter(files: Files) -> dict[str, Any]:
    """A card's metadata. A card that has none, or whose metadata is broken, is no reason to stop."""
    path = files.find(CARD)
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path else ""
    found = re.match(r"\s*---\n(.*?)\n---", text, re.DOTALL)
    try:
        metadata = yaml.safe_load(found[1]) if found else None
    except YAML_FAILURES:
        return {}
    return metadata if isinstance(metadata, dict) else {}


def _is_flat(value: Any) -> bool:
    return not any(isinstance(own, list | dict) for own in (value if isinstance(value, list) else [value]))


def write_card(folder: Path, source: Files, provenance: Provenance, kind: str, contents: Contents) -> str:
    metadata = {key: value for key, value in front_matter(source).items() if key in INHERITED and _is_flat(value)}
    if provenance.base_on_hub:
        metadata |= {"base_model": provenance.base_model, "base_model_relation": "quantized"}
    library = "gguf" if kind == "gguf" else "transformers"
    metadata |= {"library_name": library, "pipeline_tag": "text-generation", "tags": ["quantkit", kind]}
    name = "`" + re.sub(r"[`\s]", " ", provenance.base_model) + "`"
    recipe = "Another tool chose these weights, and quantkit repacked them unchanged."
    if provenance.recipe is not None:
        settings = yaml.safe_dump(provenance.recipe, sort_keys=False).splitlines()
        recipe = "\n".join(
            [f"Calibrated on {provenance.calibration_tokens:,} tokens.\n", *(f"    {s}" for s in settings)]
        )
        recipe += "\n\nLoRA adapters for the original's up_proj and down_proj do not fit these weights." * bool(
            provenance.recipe.get("rescale")
        )
    sections = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {name}, quantized",
        f"{name} in {kind} format: {'; '.join(map(str, contents.schemes))}. The base model's licence applies.",
        f"## Quality\n\n{provenance.quality_statement} `quantkit eval` measures it on your own text.",
        f"## Recipe\n\n{recipe}\n",
    ]
    (folder / CARD).write_text("\n\n".join(sections), encoding="utf-8")
    return CARD
