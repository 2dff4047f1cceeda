"""Chat templates: where a model keeps them, and a sandbox to run them in, since they are untrusted code."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, ext, nodes, parser, sandbox, utils

from quantkit.formats.files import Files

NAMED = "additional_chat_templates"
FOR_TOOLS = f"{NAMED}/tool_use.jinja"


def find_template(files: Files, name: str = "default") -> str | None:
    """As in transformers, a file of its own wins over the tokenizer's config. The processor's comes last."""
    if text := files.text("chat_template.jinja" if name == "default" else f"{NAMED}/{name}.jinja"):
        return text
    for place in ("tokenizer_config.json", "chat_template.json"):
        found = files.json(place).get("chat_template") or []
        named = {"default": found} if isinstance(found, str) else {own["name"]: own["template"] for own in found}
        if named:
            return named.get(name)
    return None


@lru_cache(8)
def compiled(text: str) -> Template:
    """With the names that transformers gives a template."""
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_reject,
        strftime_now=lambda form: datetime.now().strftime(form),
        namespace=_Namespace,
        dict=_new_dict,
    )
    return environment.from_string(text)


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for trainers. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(utils.Namespace):
    """Through Jinja's own, a template can answer for the special attributes that Python and libraries trust."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__") and name != "__class__":
            raise AttributeError(name)
        return super().__getattribute__(name)


def _new_dict(*pairs: Any, **values: Any) -> dict[Any, Any]:
    """The class itself would lend a template the methods that change any dict."""
    return dict(*pairs, **values)


_new_dict.fromkeys = lambda *given: dict.fromkeys(*given)  # type: ignore[attr-defined]


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Not `cls` or `default`, which would call what a template gives them outside the sandbox."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _reject(message: str) -> NoReturn:
    raise TemplateError(message)
