"""A model's tokenizer and chat template, without the seconds that importing transformers takes."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from quantkit.errors import QuantkitError
from quantkit.formats import templates
from quantkit.formats.files import Files
from quantkit.formats.messages import Messages, checked
from quantkit.formats.tool_calls import as_text

VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "tekken.json",
    "chat_template.jinja",
    "chat_template.json",
    templates.FOR_TOOLS,
)
SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")


def has_tokenizer(files: Files) -> bool:
    return any(files.find(name) for name in VOCABULARY_FILES)


class Tokenizer:
    def __init__(self, files: Files) -> None:
        self.files = files
        self.settings = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
        self.backend = _backend(files, self.settings)
        self.backend.no_truncation()
        self.backend.no_padding()
        named = {key: self.settings[key] for key in SPECIAL_TOKENS if self.settings.get(key)}
        self.special = {key: token["content"] if isinstance(token, dict) else token for key, token in named.items()}
        probe = self.backend.encode("a")
        self.prefix: list[int] = (
            probe.ids[: probe.special_tokens_mask.index(0)] if 0 in probe.special_tokens_mask else []
        )
        """What the tokenizer puts before a text: the BOS token, or nothing."""

    def special_id(self, role: str) -> int | None:
        return self.backend.token_to_id(self.special[role]) if role in self.special else None

    def encode(self, text: str) -> list[int]:
        """Tokenize plain text, with one BOS if the model uses one, even if the text spells it out."""
        ids = self.encode_piece(text)
        return ids if ids[: len(self.prefix)] == self.prefix else self.prefix + ids

    def encode_chat(
        self,
        messages: Messages,
        *,
        reply: bool,
        system: str | None = None,
        tools: Any = None,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Tokenize a conversation. The template writes its own BOS. With `reply`, it opens the assistant's turn."""
        if self.chat_template is None:
            raise QuantkitError(f"{self.files} has no chat template, so it takes plain text, not messages.")
        template = (self._tool_template if tools else None) or self.chat_template
        turns = checked(messages, template)
        if not isinstance(tools, list | None):
            raise QuantkitError("`tools` must be a list.")
        if system is not None and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": system})
        if not re.search(r"\{[%{][^}]*\b(tools|tool_calls)\b", template):  # it would drop them silently
            turns = as_text(turns, tools or ())
        try:
            text = templates.compiled(template).render(
                {"documents": None, **(variables or {}), **self.special},
                messages=turns,
                tools=tools,
                add_generation_prompt=reply,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise QuantkitError(f"The chat template of {self.files} rejects these messages: {error}") from error
        return self.encode_piece(text)

    def decode(self, tokens: Sequence[int]) -> str:
        """Special tokens too."""
        return self.backend.decode(list(tokens), skip_special_tokens=False)

    def encode_turns(self, messages: Messages) -> list[int]:
        """Tokenize a conversation as paragraphs of plain text."""
        return self.encode("\n\n".join(own["content"] for own in as_text(checked(messages, ""), ())))

    def encode_piece(self, text: str) -> list[int]:
        """With no BOS."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise QuantkitError(f"The text is not valid Unicode at character {error.start}. Use UTF-8.") from error
        return self.backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    @cached_property
    def chat_template(self) -> str | None:
        return templates.find_template(self.files)

    @cached_property
    def _tool_template(self) -> str | None:
        return templates.find_template(self.files, "tool_use")


def _is_whole(tokenizer: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> bool:
    """transformers amends a tokenizer.json that lacks added tokens, or that is of the first SentencePiece kind."""
    added = [token["content"] for token in (settings.get("added_tokens_decoder") or {}).values()]
    amended = "Prepend" in repr(tokenizer.normalizer) and "Llama" in str(settings.get("tokenizer_class"))
    return not amended and all(tokenizer.token_to_id(token) is not None for token in added)


def _backend(files: Files, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    if text := files.text("tokenizer.json"):
        try:
            tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise QuantkitError(f"tokenizer.json in {files} is damaged ({error}). Download it again.") from error
        if _is_whole(tokenizer, settings):
            return tokenizer
    if not has_tokenizer(files):
        raise QuantkitError(f"{files} has no tokenizer. Copy tokenizer.json there from the model's source.")
    from transformers import AutoTokenizer

    folder = next(iter(files.find_all(TOKENIZER_FILES).values())).parent
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
    except Exception as error:  # as above
        reason = " ".join(str(error).split())
        raise QuantkitError(
            f"The tokenizer files of {files} are damaged or incomplete ({reason}). Download them again."
        ) from error
