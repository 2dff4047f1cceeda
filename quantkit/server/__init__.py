"""An OpenAI-compatible server with a chat page. Its libraries are an extra, and are imported only to serve."""

import ipaddress
import logging
import shutil
import socket
import tempfile
from collections.abc import Sequence
from typing import Any

from quantkit.errors import QuantkitError, require_at_least, require_extra
from quantkit.formats.files import Location
from quantkit.inference.loading import load
from quantkit.inference.prefixes import PrefixCache
from quantkit.machine import cache_root

log = logging.getLogger(__name__)

MEMORY_SHARE, MOST_MEMORY_BYTES, MOST_DISK_BYTES = 0.25, 2e9, 8e9  # of cached prompts, by default


def serve(
    checkpoint: Location,
    backend: str = "auto",
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    name: str | None = None,
    origins: Sequence[str] = (),
    batch_size: int = 16,
    queue: int = 64,
    cache_gb: float | None = None,
    disk_cache_gb: float | None = None,
    **loading: Any,
) -> None:
    """Serve until interrupted. Other keywords go to `load`."""
    require_extra("server", "serve", "fastapi", "uvicorn", "llguidance")
    import uvicorn

    from quantkit.server.app import create_app
    from quantkit.server.engine import Engine
    from quantkit.server.guard import Access

    for flag, value, least in (
        ("--batch-size", batch_size, 1),
        ("--queue", queue, 0),
        ("--cache-gb", cache_gb, 0),
        ("--disk-cache-gb", disk_cache_gb, 0),
    ):
        require_at_least(flag, value, least)
    if api_key is not None and not api_key.strip():
        raise QuantkitError("--api-key is empty. Give a secret, or leave the flag out.")
    (folder := cache_root()).mkdir(parents=True, exist_ok=True)
    # The file has no name, so nobody else opens it, and nothing of a prompt outlives the process.
    with _bound(host, port) as listener, tempfile.TemporaryFile(dir=folder) as spill:
        address, port = listener.getsockname()[:2]
        local, model = ipaddress.ip_address(address).is_loopback, load(checkpoint, backend, **loading)
        room = model.runner.backend.most_pages * model.runner.backend.page_bytes
        memory = min(MEMORY_SHARE * room, MOST_MEMORY_BYTES) if cache_gb is None else 1e9 * cache_gb
        if memory >= room:
            raise QuantkitError(f"--cache-gb must be under the {room / 1e9:.1f} GB that the weights leave free.")
        free = shutil.disk_usage(folder).free
        disk = min(free / 4, MOST_DISK_BYTES) if disk_cache_gb is None else min(free, 1e9 * disk_cache_gb)
        prefixes = PrefixCache(model.runner, memory, disk, spill) if model.runner.backend.rewinds else None
        if not local and not api_key:
            log.warning(f"Anyone who can reach {host} can use the model. Pass --api-key to stop that.")
        with Engine(model, prefixes, batch_size, queue) as engine:
            app = create_app(engine, name or model.checkpoint.files.name, Access(api_key, local, tuple(origins)))
            url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
            log.info(f"Chat at {url}/ and point OpenAI clients at {url}/v1. Ctrl-C stops the server.")
            config = uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=2)
            uvicorn.Server(config).run([listener])


def _bound(host: str, port: int) -> socket.socket:
    """Before the model is loaded, which may take minutes."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise QuantkitError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each body waits 40 ms behind its headers
    return listener
