"""Put results in place so that they are complete or not loadable, and never on top of someone else's files."""

import json
import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from quantkit.errors import QuantkitError
from quantkit.formats.files import Files, Location, file_digest, user_path
from quantkit.formats.tensors import flush

log = logging.getLogger(__name__)

MANIFEST = "quantkit.json"
MANIFEST_VERSION = 1
STAGING = ".quantkit-partial"
MOVING = ".moving.json"
SCRATCH = "scratch"  # in the staging folder, and of no use to a later run
GGUF_MARK = "quantkit"  # among the first keys of every GGUF file that we write
LITTER = {".DS_Store", "Thumbs.db", "lost+found"}


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """A file that exists is whole."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    flush(partial)
    partial.replace(path)


def remove_folder(path: Path) -> None:
    """Renamed first, so that a kill leaves no half of it under its name."""
    shutil.rmtree(old := path.with_name(".old"), ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(old), ignore_errors=True)


def _digest(path: Path) -> str | None:
    """Weights are left out: they are large, and nobody edits them by hand."""
    return None if path.suffix in (".safetensors", ".gguf") else file_digest(path)


@contextmanager
def exclusive(lock_path: Path, output: Path) -> Iterator[None]:
    lock = FileLock(lock_path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise QuantkitError(f"Another quantkit run is writing {output}. Wait, or choose another -o.") from None
    try:
        yield
    finally:
        lock.release()
        lock_path.unlink(missing_ok=True)


class Output:
    """A folder, or a lone `.gguf` file. Work goes into `staging`, and `commit` moves it into place."""

    def __init__(self, location: Location, source: Files) -> None:
        self.path = user_path(location)
        self.is_file = self.path.suffix.lower() == ".gguf" and not self.path.is_dir()
        self.workspace = self.path.with_name(f".{self.path.name}{STAGING}") if self.is_file else self.path / STAGING
        self.staging = self.workspace / "export"
        self._committed = False
        if self.path.exists() and self.path.samefile(source.folder):
            raise QuantkitError(f"The output folder {self.path} is the input. Choose another with -o.")
        self._require_ours()

    def _require_ours(self) -> None:
        if not self.path.exists():
            return
        if self.path.is_dir():
            present = {path.name for path in self.path.iterdir()} - {STAGING} - LITTER
            ours = not present or bool(self._old_files())
        else:
            with self.path.open("rb") as file:
                head = file.read(256)
            ours = self.is_file and head.startswith(b"GGUF") and GGUF_MARK.encode() in head
        if not ours:
            raise QuantkitError(f"{self.path} exists and quantkit did not write it. Choose another -o, or remove it.")

    def _old_files(self) -> list[str]:
        """What an earlier run wrote here, config.json first. An edit since then makes a file the user's."""
        listed = Files(self.path).json(MANIFEST).get("files")
        if not isinstance(listed, dict):
            return []
        # Taken from the folder, so that a manifest cannot name a file outside it.
        names = Files(self.path).names()
        old = sorted((name for name in names if name in listed), key=lambda name: name != "config.json")
        for name in old:
            if listed[name] != _digest(self.path / name):
                raise QuantkitError(
                    f"{self.path / name} was edited after quantkit wrote it. Move it, or choose another -o."
                )
        return [*old, MANIFEST]

    @contextmanager
    def writing(self, key: str | None, size: int) -> Iterator[Path]:
        """Hold the output for one run. If that fails, a later run with the same `key` finds its finished shards."""
        created = not self.path.exists()
        self.staging = self.workspace / key[:16] if key else self.staging
        self.workspace.mkdir(parents=True, exist_ok=True)
        try:
            with exclusive(self.workspace / "lock", self.path):
                try:
                    self._prepare(key, size)
                    yield self.staging
                finally:
                    shutil.rmtree(self.staging / SCRATCH, ignore_errors=True)
                    if self._committed or key is None or not any(self.staging.rglob("*.safetensors")):
                        remove_folder(self.staging)
        except OSError as error:
            raise QuantkitError(
                f"Cannot write {self.path}: {error.strerror or error}. Put that right and run the same command again: "
                "finished work is kept."
            ) from error
        finally:
            for folder in [self.workspace, self.path] if created else [self.workspace]:
                with suppress(OSError):
                    folder.rmdir()  # only if it is empty

    def _other_runs(self) -> list[Path]:
        return [path for path in self.workspace.glob("[!.]*") if path.is_dir() and path != self.staging]

    def _prepare(self, key: str | None, size: int) -> None:
        if key is None:
            remove_folder(self.staging)
        for other in self._other_runs():
            shutil.rmtree(other / SCRATCH, ignore_errors=True)
        if self._other_runs():
            log.warning(
                f"{self.workspace} holds an unfinished run with other weights, data or settings. Until this one "
                "ends, that run's own command still resumes it."
            )
        self.staging.mkdir(exist_ok=True)
        # A run that was killed as it moved its files into place gets them back.
        for name in reversed(Files(self.staging).json(MOVING).get("names", [])):
            if (self.path / name).exists() and not (self.staging / name).exists():
                (self.path / name).replace(self.staging / name)
        (self.staging / MOVING).unlink(missing_ok=True)
        needed = size - sum(path.stat().st_size for path in self.staging.rglob("*"))
        if needed > (free := shutil.disk_usage(self.staging).free):
            raise QuantkitError(
                f"{self.path} needs {needed / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB free. Free some "
                "space, or choose another -o."
            )

    def commit(self, names: list[str], manifest: Mapping[str, Any]) -> int:
        """Move the staged files into place, and return their size. Loaders need the last of them."""
        for name in names:
            flush(self.staging / name)
        for other in self._other_runs():
            remove_folder(other)
        if self.is_file:
            (self.staging / names[-1]).replace(self.path)
            self._committed = True
            return self.path.stat().st_size
        old = self._old_files()
        if foreign := [name for name in names if name not in old and (self.path / name).exists()]:
            raise QuantkitError(f"{self.path / foreign[0]} is not quantkit's. Move it and run the same command again.")
        files = {name: _digest(self.staging / name) for name in names}
        write_json(self.staging / MANIFEST, {"version": MANIFEST_VERSION, **manifest, "files": files})
        for name in old[:-1]:  # the manifest is replaced, never missing
            (self.path / name).unlink()
        write_json(self.staging / MOVING, {"names": names})
        for name in [MANIFEST, *names]:
            (self.path / name).parent.mkdir(exist_ok=True)
            (self.staging / name).replace(self.path / name)
        self._committed = True
        return sum((self.path / name).stat().st_size for name in names)

    @contextmanager
    def helping(self, key: str, rank: int) -> Iterator[Path]:
        """A folder for a process that helps the writer, perhaps on another machine. It outlasts a failed run."""
        path = self.path.resolve()
        root = path.with_name(f".{path.name}{STAGING}-{rank}")
        for stale in [own for own in root.glob("*") if own.name != key]:
            shutil.rmtree(stale)
        (root / key).mkdir(parents=True, exist_ok=True)
        yield root / key
        shutil.rmtree(root)
