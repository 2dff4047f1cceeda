"""From a folder or a Hub id to a model that generates."""

import inspect
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from quantkit.backends import open_backend, require_available
from quantkit.errors import QuantkitError
from quantkit.formats.checkpoint import Checkpoint
from quantkit.formats.files import Location
from quantkit.formats.tokenizer import Tokenizer
from quantkit.inference.model import Model
from quantkit.inference.runner import Runner
from quantkit.team import ALONE, Team


class _Loading(Model):
    """Awaiting it leaves the event loop free. Using it before that waits."""

    def __init__(self, future: Future[Model]) -> None:
        self._future = future

    def __getattr__(self, name: str) -> Any:
        return getattr(self._future.result(), name)

    def __await__(self) -> Generator[Any, None, Model]:
        import asyncio

        return asyncio.wrap_future(self._future).__await__()


def load(
    checkpoint: Location,
    backend: str = "auto",
    *,
    revision: str | None = None,
    threads: int | None = None,
    kv_bits: int = 16,
    draft: Location | None = None,
    team: Team = ALONE,
) -> Model:
    """Load a folder or Hub id, quantized or not. `draft` is a smaller model that guesses tokens for it."""

    def opened() -> Model:
        require_available(backend)
        source = Checkpoint(checkpoint, revision)
        tokenizer = Tokenizer(source.files)
        drafter = None if draft is None else load(draft, backend, threads=threads, kv_bits=kv_bits)
        if drafter:
            _require_draft(source, tokenizer, drafter)
        return Model(source, tokenizer, Runner(open_backend(source, backend, threads, kv_bits, team=team)), drafter)

    # A running loop would not tell: a notebook always has one, and its plain calls should fail where they stand.
    frame = inspect.currentframe()
    if not (
        frame and frame.f_back and frame.f_back.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
    ):
        return opened()
    loading = _Loading((pool := ThreadPoolExecutor(1)).submit(opened))
    pool.shutdown(wait=False)
    return loading


def _require_draft(source: Checkpoint, tokenizer: Tokenizer, drafter: Model) -> None:
    if source.anatomy.is_recurrent or drafter.checkpoint.anatomy.is_recurrent:
        raise QuantkitError("--draft needs two models without recurrent layers: those cannot take a wrong guess back.")
    if (
        drafter.tokenizer.backend.get_vocab() != tokenizer.backend.get_vocab()
        or drafter.checkpoint.vocabulary < tokenizer.backend.get_vocab_size()
    ):
        raise QuantkitError(f"{drafter.checkpoint} cannot draft for {source}: their vocabularies differ.")
