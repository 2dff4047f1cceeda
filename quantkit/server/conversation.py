"""From a chat request to the prompt that the model's template makes of it."""

import json
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.formats.messages import text_of
from quantkit.formats.tokenizer import Tokenizer
from quantkit.inference.constraint import json_rule
from quantkit.server.requests import Chat, Function, Message, Tool


def offered(chat: Chat) -> list[Function]:
    """The functions that the reply may call."""
    functions, choice = [tool.function for tool in chat.tools], chat.tool_choice
    if isinstance(choice, Tool):
        functions = [own for own in functions if own.name == choice.function.name]
    if not functions and choice not in ("auto", "none"):
        raise QuantkitError("tool_choice asks for a function that is not among the tools.")
    return [] if choice == "none" else functions


def calls_grammar(chat: Chat) -> str | None:
    """Where a call is required, or is the one way out of a JSON schema. Each schema keeps its own `$defs`."""
    functions, free = offered(chat), chat.tool_choice == "auto"
    if not functions or (free and chat.json_schema is None):
        return None
    openings = [json.dumps(json.dumps({"name": own.name, "arguments": 0})[:-2]) for own in functions]
    several = chat.parallel_tool_calls and not isinstance(chat.tool_choice, Tool)
    rules = [
        "start: call" + ' ("\\n" call)*' * several + " | answer" * free,
        "call: " + " | ".join(f'{opening} arguments{index} "}}"' for index, opening in enumerate(openings)),
        *(f"arguments{index}: {json_rule({'type': 'object'} | own.parameters)}" for index, own in enumerate(functions)),
        *([f"answer: {json_rule(chat.json_schema or {})}"] if free else []),
    ]
    return "\n".join(rules)


def prompt_of(chat: Chat, tokenizer: Tokenizer) -> list[int]:
    """Many templates take only one system turn, and only at the start."""
    turns = list(map(_turn, chat.messages))
    system = [own["content"] for own in turns if own["role"] == "system"]
    messages = [{"role": "system", "content": "\n\n".join(system)}] * bool(system)
    messages += [own for own in turns if own["role"] != "system"]
    tools = [{"type": "function", "function": own.model_dump()} for own in offered(chat)]
    effort = {"reasoning_effort": chat.reasoning_effort} if chat.reasoning_effort else {}
    return tokenizer.encode_chat(
        messages, reply=True, tools=tools or None, variables=effort | chat.chat_template_kwargs
    )


def _turn(message: Message) -> dict[str, Any]:
    turn = message.model_dump(exclude_none=True)
    if message.role.strip().lower() in ("system", "developer"):
        turn["role"] = "system"
    if thought := message.reasoning or message.reasoning_content:
        turn |= {"reasoning": thought, "reasoning_content": thought}
    return turn | {"content": text_of(turn["content"])}
