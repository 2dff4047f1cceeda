"""Bring a conversation to the form that chat templates expect.

Templates print whatever they are given, so a wrong key or role would silently become a strange turn.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from quantkit.errors import QuantkitError, require_choice

Messages = Sequence[Mapping[str, Any]]
ROLES = ("system", "user", "assistant", "tool")  # and any other that the template names


def text_of(content: Any) -> Any:
    """Typed parts that are all text become one string."""
    if isinstance(content, list) and all(
        isinstance(own, Mapping) and isinstance(own.get("text"), str) for own in content
    ):
        return "\n".join(own["text"] for own in content)
    return content


def checked(messages: object, template: str) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise QuantkitError("`messages` must be a list of at least one message.")
    return [_message(number, own, template) for number, own in enumerate(messages, 1)]


def _message(number: int, given: object, template: str) -> dict[str, Any]:
    message = {key: own for key, own in given.items() if own is not None} if isinstance(given, Mapping) else {}
    calls = message.pop("tool_calls", None)
    role, content = message.get("role"), text_of(message.get("content", "" if calls else None))
    if not (isinstance(role, str) and isinstance(content, str)):
        raise QuantkitError(f"Message {number} needs a `role` and a `content`, both strings.")
    role = role.strip().lower()
    if not any(f"{quote}{role}{quote}" in template for quote in "'\"" if role):
        require_choice("role", role, ROLES)
    try:
        return message | {"role": role, "content": content} | ({"tool_calls": list(map(_call, calls))} if calls else {})
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise QuantkitError(f"Each tool call of message {number} needs a `name`, and `arguments` in JSON.") from error


def _call(call: Mapping[str, Any]) -> dict[str, Any]:
    """Clients send the arguments as text, and templates write them as JSON themselves."""
    function = call.get("function") or call
    arguments = function.get("arguments") or {}
    parsed = {"name": function["name"], "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}
    return {**call, "type": "function", "function": parsed}
