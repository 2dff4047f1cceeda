"""A real server process, on a free port of loopback."""

import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx2 as httpx


@contextmanager
def served(checkpoint, *flags):
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        command = [sys.executable, "-m", "quantkit", "serve", checkpoint, "--port", 0, *flags]
        with subprocess.Popen(list(map(str, command)), stdout=output, stderr=output) as process:
            try:
                while not (found := re.search(r"Chat at (\S+)/", log.read_text("utf-8"))):
                    assert process.poll() is None, log.read_text("utf-8")
                    time.sleep(0.1)
                with httpx.Client(base_url=found[1], timeout=120, trust_env=False) as http:
                    yield SimpleNamespace(url=found[1], http=http, log=log, pid=process.pid)
            finally:
                process.send_signal(signal.SIGTERM if sys.platform == "win32" else signal.SIGINT)
                process.wait(30)


def wait_until_idle(server, seconds=20):
    deadline = time.monotonic() + seconds
    while (health := server.http.get("/health").json())["running"] or health["waiting"]:
        assert time.monotonic() < deadline, health
        time.sleep(0.05)
