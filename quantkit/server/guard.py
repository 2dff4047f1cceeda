"""Who may ask, and how much they may send."""

import secrets
from dataclasses import dataclass
from typing import TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError

from quantkit.server.errors import ApiError

Body = TypeVar("Body", bound=BaseModel)
LOCAL_NAMES = ("localhost", "::1", "host.docker.internal")


@dataclass(frozen=True)
class Access:
    api_key: str | None
    local: bool  # it listens on loopback
    origins: tuple[str, ...]

    async def __call__(self, request: Request) -> None:
        """Any web page can send requests to loopback, under its own origin or under a name that it points there."""
        headers = request.headers
        if self.api_key:
            given = headers.get("authorization", "").partition(" ")[2].strip()
            if not secrets.compare_digest(given.encode("latin-1"), self.api_key.strip().encode()):
                raise ApiError(401, "The API key is missing or wrong.", "invalid_api_key")
            return
        server = request.scope["server"][0]
        if self.local and request.url.hostname not in (*LOCAL_NAMES, server):
            raise ApiError(403, "Without --api-key this server answers only under the name localhost.")
        origin = headers.get("origin")
        if origin and origin.partition("://")[2] != headers.get("host") and not {origin, "*"} & {*self.origins}:
            raise ApiError(403, "Pages of other origins are refused. Allow this one with --cors-origin.")


async def parsed(request: Request, kind: type[Body], limit: int) -> Body:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if max(len(body), int(request.headers.get("content-length", 0))) > limit:
            raise ApiError(413, f"The request is over {limit:,} bytes.", "request_too_large")
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = max(error.errors(), key=lambda own: len(own["loc"]))
        place = ".".join(str(own) for own in first["loc"] if "[" not in str(own))
        raise ApiError(400, f"{place or 'The body'}: {first['msg']}.", param=place or None) from None
