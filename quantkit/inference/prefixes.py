"""Pages of the KV cache that jobs have filled, for later prompts that begin the same way.

A full page never changes, so jobs share it. It is known by a digest of all the tokens up to its end.
"""

import hashlib
import logging
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import BinaryIO

import numpy as np

from quantkit.backends.base import PAGE_TOKENS
from quantkit.inference.runner import Context, Runner

log = logging.getLogger(__name__)


def _keys(tokens: Sequence[int]) -> Iterator[bytes]:
    digest = hashlib.sha256()
    for page in np.array(tokens[: len(tokens) - len(tokens) % PAGE_TOKENS], np.int64).reshape(-1, PAGE_TOKENS):
        digest.update(page.data)
        yield digest.digest()


class PrefixCache:
    def __init__(self, runner: Runner, memory_bytes: float, disk_bytes: float, file: BinaryIO) -> None:
        """Those used longest ago leave memory for `file`, and then that too."""
        self.runner, self.file, self.size = runner, file, runner.backend.page_bytes
        self.memory_pages, self.disk_pages = int(memory_bytes // self.size), int(disk_bytes // self.size)
        self.held: OrderedDict[bytes, int] = OrderedDict()
        self.spilled: OrderedDict[bytes, int] = OrderedDict()  # places in the file
        self._users: Counter[int] = Counter()

    def restore(self, context: Context, tokens: Sequence[int]) -> None:
        """Give an empty context as many of these tokens' pages as are known."""
        for key in _keys(tokens):
            if key not in self.held:
                if key not in self.spilled:
                    break
                self.file.seek(self.spilled[key] * self.size)
                self.held[key] = self.runner.page_of(np.frombuffer(self.file.read(self.size), np.uint8))
            self._users[self.held[key]] += 1
            context.pages.append(self.held[key])
            context.length += PAGE_TOKENS

    def share(self, context: Context, tokens: Sequence[int]) -> None:
        """Offer the full pages of a job that is still running."""
        for page, key in zip(context.pages, _keys(tokens[: context.length]), strict=False):
            if key not in self.held:
                self.held[key], self._users[page] = page, 1

    def release(self, context: Context, tokens: Sequence[int]) -> None:
        unwanted = Context()
        # From the end, so that a text's later pages leave first: without the earlier ones they are of no use.
        for page, key in reversed(list(zip_longest(context.pages, _keys(tokens[: context.length])))):
            if key is None or self.held.setdefault(key, page) != page:
                unwanted.pages.append(page)
            if key is not None:
                self.held.move_to_end(key)
        self._users -= Counter(context.pages)
        context.length, context.pages = 0, []
        idle = [key for key, page in self.held.items() if not self._users[page]]
        for key in idle[: max(0, len(idle) - self.memory_pages)]:
            unwanted.pages.append(page := self.held.pop(key))
            self._spill(key, page)
        self.runner.rewind(unwanted)

    def _spill(self, key: bytes, page: int) -> None:
        if key in self.spilled:
            self.spilled.move_to_end(key)
        elif self.disk_pages:
            full = len(self.spilled) >= self.disk_pages
            place = self.spilled.popitem(last=False)[1] if full else len(self.spilled)
            try:
                self.file.seek(place * self.size)
                self.file.write(self.runner.backend.read_page(page).data)
                self.file.flush()
                self.spilled[key] = place
            except OSError as error:
                log.warning(f"No more prompts are cached on disk: {error.strerror}.")
                self.spilled, self.disk_pages = OrderedDict(), 0
