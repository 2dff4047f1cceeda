"""A reply's text as its tokens arrive: whole characters only, and nothing of a stop string."""

from collections.abc import Sequence

from tokenizers import Tokenizer

LOOKBEHIND = 4  # tokens decoded before the new ones: a token's spelling may depend on its neighbour
THINK, THOUGHT = "<think>", "</think>"


def undecided(text: str, markers: Sequence[str]) -> int:
    """How many of a text's last characters may yet become one of the markers."""
    return max((n for own in markers for n in range(1, len(own)) if text.endswith(own[:n])), default=0)


class Reply:
    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], stops: Sequence[str]) -> None:
        """`before` is the text that the reply continues, which decides whether it begins with a space."""
        self.tokenizer, self.stops = tokenizer, stops
        self.text, self.stopped = "", False
        self._settled, self._pending = list(before[-LOOKBEHIND:]), list[int]()
        self._closed, self._given = False, 0

    def add(self, token: int) -> None:
        self._pending.append(token)
        self._settle()

    def close(self) -> None:
        if not self.stopped:
            self._settle(last=True)
        self._closed = True

    def _settle(self, last: bool = False) -> None:
        old, whole = (self.tokenizer.decode(ids) for ids in (self._settled, self._settled + self._pending))
        if whole.endswith("\ufffd") and not last:
            return  # the character's other bytes may follow
        # Where the earlier tokens begin inside a character, their spelling changes, so decode the new ones alone.
        text = self.text + (whole[len(old) :] if whole.startswith(old) else self.tokenizer.decode(self._pending))
        self._settled, self._pending = self._pending if whole != old else self._settled, []
        found = [at for stop in self.stops if (at := text.find(stop, max(0, len(self.text) - len(stop)))) >= 0]
        self.text, self.stopped = text[: min(found, default=None)], bool(found)

    def take(self) -> str:
        """The text since the last call, less an ending that may yet become a stop string. Another thread may ask."""
        closed, text = self._closed, self.text
        end = len(text) - (0 if closed else undecided(text, self.stops))
        piece, self._given = text[self._given : end], max(end, self._given)
        return piece
