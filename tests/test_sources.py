"""Finding and opening a model: folders, shards and the Hub."""

import os
import shutil
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from quantkit import QuantkitError
from quantkit.formats.checkpoint import Checkpoint
from tests.tiny import read_json, write_json

SERVED = ("/owner/tiny/resolve/", "/owner/flaky/resolve/")
INDEX = "model.safetensors.index.json"


def test_damaged_shards_are_named(int4, copy_of):
    folder = copy_of(int4)
    shard = sorted(folder.glob("*.safetensors"))[1]
    damages = {
        "truncated or damaged": shard.read_bytes()[:-10],
        "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
        "truncated": (2**60).to_bytes(8, "little") + b"{}",
    }
    for message, data in damages.items():
        shard.write_bytes(data)
        with pytest.raises(QuantkitError, match=f"{shard.name} is .*{message}"):
            Checkpoint(folder)
    shard.unlink()
    with pytest.raises(QuantkitError, match=f"lacks the shard {shard.name}"):
        Checkpoint(folder)


def test_a_shard_index_cannot_leave_its_folder(int4, tiny, copy_of):
    folder = copy_of(int4)
    index = read_json(folder / INDEX)
    index["weight_map"]["lm_head.weight"] = str(tiny / "model.safetensors")
    write_json(folder / INDEX, index)
    with pytest.raises(QuantkitError, match="not a file of that folder"):
        Checkpoint(folder)


def test_pickles_are_not_opened(tiny, copy_of):
    folder = copy_of(tiny)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(QuantkitError, match="does not open pickled"):
        Checkpoint(folder)


def test_wrong_locations_are_explained(tiny, tmp_path):
    cases = {tmp_path: "no config.json", tmp_path / "absent": "no folder", tiny / "config.json": "is a file"}
    for location, message in (cases | {tmp_path / "a.gguf": "does not read it"}).items():
        with pytest.raises(QuantkitError, match=message):
            Checkpoint(location)


@pytest.fixture
def hub(int4, tmp_path):
    """Run quantkit against a Hub on loopback that serves `owner/tiny` file by file, and lists nothing."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = int4 / self.path.rpartition("/")[2]
            status, headers, body = 401, {"X-Error-Code": "RepoNotFound"}, b""
            if self.path.startswith("/owner/flaky/") and file.name == "quantize_config.json":
                status, headers = 418, {}
            elif self.path.startswith("/owner/gated/"):
                headers = {"X-Error-Code": "GatedRepo"}
            elif self.path.startswith(SERVED) and file.is_file():
                body = file.read_bytes()
                status, headers = 200, {"ETag": f'"{sha1(body).hexdigest()}"'}
            elif self.path.startswith(SERVED):
                status, headers = 404, {"X-Error-Code": "EntryNotFound"}
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body), "X-Repo-Commit": "a" * 40}).items():
                self.send_header(key, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    def run(*arguments, **extra):
        address = f"http://127.0.0.1:{server.server_port}"
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment = inherited | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"} | extra
        command = [sys.executable, "-m", "quantkit", *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield run
        server.shutdown()


def test_a_sharded_hub_model_loads_without_a_listing_and_then_offline(hub):
    online, offline = hub("check", "owner/tiny"), hub("check", "owner/tiny", HF_HUB_OFFLINE="1")
    assert online.stdout.endswith("vllm serve owner/tiny\n"), online.stderr
    assert offline.stdout == online.stdout, offline.stderr


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("owner/gated", "is gated. Accept"),
        ("owner/absent", "the spelling"),
        ("owner/flaky", "Cannot fetch quantize_config.json"),
    ],
)
def test_a_gated_missing_or_failing_hub_model_gives_one_message(hub, model, message):
    result = hub("generate", model, "Hello")
    assert (result.returncode, result.stdout, result.stderr.count("Error")) == (2, "", 1), result.stderr
    assert message in result.stderr.splitlines()[-1]


def test_a_snapshot_in_the_hubs_cache_is_named_by_its_id(tiny, tmp_path):
    snapshot = shutil.copytree(tiny, tmp_path / "models--owner--tiny-1B" / "snapshots" / "0a1b")
    assert [Checkpoint(folder).files.name for folder in (snapshot, tiny)] == ["owner/tiny-1B", "tiny"]
