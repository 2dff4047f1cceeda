"""A request's life: its place in the queue, its jobs, and their news as one JSON body or as server-sent events."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi import Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from quantkit.inference.model import Model
from quantkit.server.choices import Choice, Json
from quantkit.server.engine import Engine, Ticket
from quantkit.server.errors import ApiError
from quantkit.server.guard import parsed
from quantkit.server.requests import Asked, Chat

EVENT_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Answer(Response):
    """It does its work while it is being sent, so that one scope covers every way in which that can end."""

    def __init__(
        self, engine: Engine, name: str, kind: type[Asked], prepare: Callable[[Model, Any], list[Choice]], limit: int
    ) -> None:
        super().__init__()
        self.engine, self.kind, self.prepare, self.limit, self.is_chat = engine, kind, prepare, limit, kind is Chat
        prefix = "chatcmpl" if self.is_chat else "cmpl"
        self.head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.engine.place():
            self.asked = await parsed(Request(scope, receive), self.kind, self.limit)
            self.choices = await run_in_threadpool(self.prepare, self.engine.model, self.asked)
            ticket = self.engine.submit([own.job for own in self.choices], self.asked.stream)
            gone = asyncio.ensure_future(receive())  # after the body, all that can come is a disconnection
            gone.add_done_callback(lambda _: ticket.cancel())
            try:
                if self.asked.stream:
                    await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
                    async for event in self._events(ticket):
                        await send({"type": "http.response.body", "body": event.encode(), "more_body": True})
                    await send({"type": "http.response.body"})
                else:
                    found = sorted([own async for news in self._news(ticket) for own in news], key=lambda c: c["index"])
                    body = await run_in_threadpool(self._json, found, usage=self._usage())
                    await Response(body, media_type="application/json")(scope, receive, send)
            finally:
                gone.cancel()

    async def _news(self, ticket: Ticket) -> AsyncIterator[list[Json]]:
        async for _ in ticket.changes():
            yield [news for own in self.choices if (news := own.news(whole=not self.asked.stream))]
            if all(own.ended for own in self.choices):
                return

    async def _events(self, ticket: Ticket) -> AsyncIterator[str]:
        def event(choices: list[Json], **more: Any) -> str:
            return f"data: {self._json(choices, **more)}\n\n"

        for own in self.choices if self.is_chat else ():
            yield event([{"index": own.index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}])
        try:
            async for news in self._news(ticket):
                yield "".join(event([own]) for own in news) or ": waiting\n\n"
        except ApiError as error:
            yield f"data: {json.dumps(error.body)}\n\n"
            return
        if self.asked.stream_options.include_usage:
            yield event([], usage=self._usage())
        yield "data: [DONE]\n\n"

    def _json(self, choices: list[Json], **more: Any) -> str:
        kind = ("chat.completion" + ".chunk" * self.asked.stream) if self.is_chat else "text_completion"
        return json.dumps(self.head | {"object": kind, "choices": choices} | more)

    def _usage(self) -> Json:
        firsts = [own.job for own in self.choices[:: self.asked.n]]
        prompt, new = sum(job.prompt_tokens for job in firsts), sum(own.new_tokens for own in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(job.cached_tokens for job in firsts)},
        }
