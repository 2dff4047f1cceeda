"""A reply's text as its tokens arrive: whole characters only, and nothing of a stop string."""

from collections.abc import Sequence

from tokenizers import Tokenizer

LOOKBEHIND = 4  # tokens decoded before the new ones: a token's spelling may depend on its neighbour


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
        self._closed = True
        if not self.stopped:
            self._settle()

    def _settle(self) -> None:
        old, whole = (self.tokenizer.decode(ids) for ids in (self._settled, self._settled + self._pending))
        if whole.endswith("\ufffd") and not self._closed:
            return  # the character's other bytes may follow
        searched = len(self.text)
        # Where the earlier tokens begin inside a character, their spelling changes, so decode the new ones alone.
        self.text += whole[len(old) :] if whole.startswith(old) else self.tokenizer.decode(self._pending)
        self._settled, self._pending = self._pending if whole != old else self._settled, []
        found = [at for stop in self.stops if (at := self.text.find(stop, max(0, searched - len(stop)))) >= 0]
        if found:
            self.text, self.stopped = self.text[: min(found)], True

    def take(self) -> str:
        """The text since the last call, less an ending that may yet become a stop string."""
        undecided = [n for stop in self.stops for n in range(1, len(stop)) if self.text.endswith(stop[:n])]
        end = len(self.text) - (0 if self._closed else max(undecided, default=0))
        piece, self._given = self.text[self._given : end], max(end, self._given)
        return piece
