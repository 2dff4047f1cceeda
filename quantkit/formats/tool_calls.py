"""Tool calls as text: found in a reply in any family's syntax, and written out for a template that has none."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

OPEN, CLOSE = "<tool_call>", "</tool_call>"
BARE = ("{", "[", "```")  # how a reply that is nothing but calls may begin
Schemas = Mapping[str, Mapping[str, Any]]
Call = tuple[str, Any]
OFFER = (
    "You can call these functions:\n{}\n\nTo call one, reply with "
    + OPEN
    + '{{"name": the function\'s name, "arguments": an object with its arguments}}'
    + CLOSE
)


def as_text(messages: Sequence[dict[str, Any]], tools: Sequence[Any]) -> list[dict[str, Any]]:
    turns = []
    for message in messages:
        calls = ({key: own["function"][key] for key in ("name", "arguments")} for own in message.get("tool_calls", ()))
        text = message["content"] + "".join(OPEN + json.dumps(call, ensure_ascii=False) + CLOSE for call in calls)
        result = {"role": "user", "content": f"<tool_response>{text}</tool_response>"}
        turns.append(result if tools and message["role"] == "tool" else message | {"content": text})
    if tools:
        system = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
        offer = OFFER.format("\n".join(json.dumps(own, ensure_ascii=False) for own in tools))
        turns.insert(0, {"role": "system", "content": "\n\n".join([*system, offer])})
    return turns


def calls_in(text: str, functions: Schemas) -> list[tuple[str, str]]:
    """Each call's name and its arguments as JSON. None at all unless the whole text is calls of these functions."""
    text = re.sub(r"\A```\w*|```\Z", "", text.strip())
    # Not inside the strings of bare JSON, which may quote the tags.
    bodies = [own.partition(CLOSE)[0] for own in text.split(OPEN)[1:]] if text.startswith(OPEN) else [text]
    for read in (_json, _pythonic, lambda body: _tagged(body, functions)):
        with suppress(ValueError, SyntaxError, KeyError, TypeError, AttributeError, RecursionError, MemoryError):
            calls = [call for body in bodies for call in read(body.strip())]
            if calls and all(name in functions and isinstance(given, dict) for name, given in calls):
                return [(name, json.dumps(given, ensure_ascii=False, allow_nan=False)) for name, given in calls]
    return []


def _json(text: str) -> Iterator[Call]:
    """Hermes and Qwen, Llama 3, Mistral and Granite: objects, or lists of them."""
    while text:
        value, end = json.JSONDecoder().raw_decode(text)
        for call in value if isinstance(value, list) else [value]:
            given = call.get("arguments", call.get("parameters", {} if len(call) == 1 else None))
            yield call["name"], json.loads(given) if isinstance(given, str) else given
        text = text[end:].lstrip(" \n;,")


def _pythonic(text: str) -> Iterator[Call]:
    """Llama 4: `[get_weather(city="Lima")]`. It is parsed and never run."""
    tree: Any = ast.parse(text, mode="eval").body
    for call in tree.elts:
        if call.args:
            raise ValueError("an argument has no name")
        yield (
            ast.unparse(call.func),
            {own.arg: ast.literal_eval(_Constants().visit(own.value)) for own in call.keywords},
        )


class _Constants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant({"true": True, "false": False, "null": None}[node.id])


def _tagged(text: str, functions: Schemas) -> Iterator[Call]:
    """Qwen3-Coder: `<function=name><parameter=key>value</parameter></function>`. Only the schema gives types."""
    whole: Any = re.fullmatch(r"<function=([^>]+)>(.*)</function>", text, re.DOTALL)
    kinds = functions[whole[1]].get("properties", {})
    pairs = re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", whole[2], re.DOTALL)
    is_text = {key: kinds.get(key, {}).get("type", "string") == "string" for key, _ in pairs}
    yield whole[1], {key: value if is_text[key] else json.loads(value) for key, value in pairs}
