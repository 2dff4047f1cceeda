"""Recognise the common layouts of a record, and bring each to tokens, messages or text."""

from typing import Any

from quantkit.calibration.records import parse_json
from quantkit.errors import QuantkitError

PAIRS = [
    (asked, answer)
    for asked in ("instruction", "prompt", "question")
    for answer in ("output", "completion", "response", "answer")
]
WHOLE = ("input_ids", "messages", "conversations", "text", "content")
KEYS = {*WHOLE, *(key for pair in PAIRS for key in pair), "system", "input", "context", "tools"}
SPEAKERS = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


def plain_key(key: Any) -> str:
    return "_".join(str(key).strip("\ufeff").lower().split())


def sample_of(record: Any) -> dict[str, Any]:
    """With `input_ids`, `messages` and perhaps `tools`, or `text`, which may be empty."""
    if isinstance(record, str):
        return {"text": record}
    named = {plain_key(key): own for key, own in record.items()} if isinstance(record, dict) else {"": record}
    given = {key: own for key, own in named.items() if own is not None and own != ""}
    if "input_ids" in given:
        return {"input_ids": _structured(given["input_ids"])}
    if (messages := _messages(given, named)) is not None:
        if "system" in given and isinstance(messages, list) and not any(_role(own) == "system" for own in messages):
            messages = [{"role": "system", "content": given["system"]}, *messages]
        return {"messages": messages, "tools": _structured(given.get("tools")) or None}
    if named and not named.keys() & {"text", "content", "prompt"} and (given.keys() & KEYS or not named.keys() & KEYS):
        raise QuantkitError(
            f"It needs one of the keys {', '.join(WHOLE)}, or a pair such as instruction and output, or prompt and "
            f"completion. It has: {', '.join(filter(None, given)) or 'none'}."
        )
    if not isinstance(text := given.get("text", given.get("content", given.get("prompt", ""))), str):
        raise QuantkitError("`text` must be a string.")
    return {"text": text}


def _structured(value: Any) -> Any:
    """Tables hold lists as JSON."""
    return parse_json(value) if isinstance(value, str) else value


def _role(message: Any) -> Any:
    return message.get("role") if isinstance(message, dict) else None


def _messages(given: dict[str, Any], named: dict[str, Any]) -> Any:
    if key := next((key for key in ("messages", "conversations") if key in given), None):
        turns = _structured(given[key])
        return list(map(_turn, turns)) if isinstance(turns, list) else turns
    pair = next((own for own in PAIRS if named.keys() >= {*own} and given.keys() & {*own}), None)
    if pair is None:
        return None
    asked, answer = given.get(pair[0], ""), given.get(pair[1], "")
    if isinstance(asked, list) and isinstance(answer, list):
        return list(map(_turn, asked + answer))
    if isinstance(asked, str):
        asked = "\n\n".join(filter(None, [asked, *(str(given[key]) for key in ("input", "context") if key in given)]))
    answer = str(answer) if isinstance(answer, int | float) else answer
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]


def _turn(message: Any) -> Any:
    """ShareGPT says `from` and `value`, and has its own names for the speakers."""
    if not isinstance(message, dict):
        return message
    message = {plain_key(key): own for key, own in message.items() if own is not None}
    role = message.pop("from", None) or message.get("role")
    role = SPEAKERS.get(role.strip().lower(), role.strip().lower()) if isinstance(role, str) else role
    return message | {"role": role, "content": message.pop("value", message.get("content"))}
