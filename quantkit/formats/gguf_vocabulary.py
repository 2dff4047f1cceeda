"""Describe a tokenizer to llama.cpp, which has tokenizers of its own and must be told which one matches."""

import json
import re
from typing import Any

from gguf import GGUFWriter, TokenType

from quantkit.errors import QuantkitError
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.tokenizer import Tokenizer

WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER, LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
TEKKEN = (
    rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each way of splitting text before merging.
SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (WORDS + r"\p{N}{1,3}" + REST, "ByteLevel"): "llama-bpe",
    (WORDS + r"\p{N}" + REST, "ByteLevel"): "qwen2",
    (TEKKEN, "ByteLevel"): "tekken",
}


class Vocabulary:
    def __init__(self, source: Checkpoint) -> None:
        self.source, self.tokenizer = source, Tokenizer(source.files)
        self.description = json.loads(self.tokenizer.backend.to_str())
        model, splitter = self.description["model"], self.description["pre_tokenizer"] or {}
        steps = tuple(
            step.get("pattern", {}).get("Regex", step.get("type")) for step in splitter.get("pretokenizers", [splitter])
        )
        self.sentencepiece = bool(model.get("byte_fallback"))
        self.splitter = "default" if self.sentencepiece else SPLITTERS.get(steps)
        if model["type"] != "BPE" or self.splitter is None:
            raise QuantkitError(
                f"The gguf format cannot hold this checkpoint exactly: quantkit knows no tokenizer in llama.cpp that "
                f"matches that of {source}. Use --format gptq or compressed-tensors."
            )

    def write(self, writer: GGUFWriter) -> None:
        by_id = {index: token for token, index in self.tokenizer.backend.get_vocab().items()}
        added = {token["id"]: token for token in self.description["added_tokens"]}
        tokens = [by_id.get(index, f"[PAD{index}]") for index in range(self.source.vocabulary)]
        merges = self.description["model"]["merges"]
        writer.add_tokenizer_model("llama" if self.sentencepiece else "gpt2")
        writer.add_tokenizer_pre(str(self.splitter))
        writer.add_token_list(tokens)
        writer.add_token_types([self._type(by_id.get(index), added.get(index)) for index in range(len(tokens))])
        if self.sentencepiece:
            # llama.cpp joins the pair that makes the best-scored piece, so an earlier merge gets a higher score.
            scores = {left + right: -float(rank) for rank, (left, right) in reversed(list(enumerate(merges)))}
            writer.add_token_scores([scores.get(token, -1e9) for token in tokens])
            writer.add_add_space_prefix(self.tokenizer.backend.encode("a", add_special_tokens=False).tokens[0] != "a")
        else:
            writer.add_token_merges([" ".join(pair) for pair in merges])
        self._write_special(writer)

    def _type(self, token: str | None, added: dict[str, Any] | None) -> TokenType:
        if token is None:
            return TokenType.UNUSED
        if self.sentencepiece and token == self.description["model"].get("unk_token"):
            return TokenType.UNKNOWN
        if added:
            return TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        return TokenType.BYTE if self.sentencepiece and re.fullmatch("<0x[0-9A-F]{2}>", token) else TokenType.NORMAL

    def _write_special(self, writer: GGUFWriter) -> None:
        tokenizer = self.tokenizer
        roles = {
            "bos_token": writer.add_bos_token_id,
            "unk_token": writer.add_unk_token_id,
            "pad_token": writer.add_pad_token_id,
        }
        for role, add in roles.items():
            token = tokenizer.prefix[0] if role == "bos_token" and tokenizer.prefix else tokenizer.special_id(role)
            if token is not None:
                add(token)
        # llama.cpp stops on any of these three.
        enders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
        for add, token in zip(enders, self.source.end_tokens(tokenizer), strict=False):
            add(token)
        writer.add_add_bos_token(bool(tokenizer.prefix))
        if tokenizer.chat_template:
            writer.add_chat_template(tokenizer.chat_template)
