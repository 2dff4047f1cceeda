"""The files of a model, in a folder or on the Hub.

Hub files are fetched one by one, by name: some mirrors cannot list a repository.
"""

import hashlib
import json
import logging
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from quantkit.architectures.presets import find_preset
from quantkit.errors import QuantkitError
from quantkit.formats.sketches import SKETCHES
from quantkit.json_kinds import require_kind

log = logging.getLogger(__name__)

Location = str | os.PathLike[str]
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def user_path(location: Location) -> Path:
    if not os.fspath(location):
        raise QuantkitError("A path is empty, as from a variable that is not set. For the current folder, give `.`.")
    return Path(os.path.expanduser(location))  # noqa: PTH111, since Path's method raises at a name such as ~draft


class Files:
    """A model's folder."""

    hub_id: str | None = None

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def public_id(self) -> str | None:
        """Its Hub id, also where the folder is a snapshot in the Hub's cache."""
        cached = re.search(r"/models--([^/]+)/snapshots/[^/]+$", self.folder.resolve().as_posix())
        return self.hub_id or (cached[1].replace("--", "/") if cached else None)

    @property
    def name(self) -> str:
        """What to call the model in public: never a path."""
        return self.public_id or self.folder.resolve().name

    @property
    def origin(self) -> tuple[str, str | None]:
        """The location and revision under which another process finds the same files."""
        return str(self), self.folder.name if self.hub_id else None

    def __str__(self) -> str:
        return self.hub_id or str(self.folder)

    def find(self, name: str) -> Path | None:
        return self.folder / name if (self.folder / name).is_file() else None

    def remote_header(self, shard: str) -> dict[str, Any] | None:
        """The header of a shard that is not on this machine."""
        return None

    def find_all(self, names: Sequence[str]) -> dict[str, Path]:
        with ThreadPoolExecutor(8) as pool:
            return {name: path for name, path in zip(names, pool.map(self.find, names), strict=True) if path}

    def names(self) -> list[str]:
        """Every file in the folder and one level below, where that can be known."""
        paths = [*self.folder.glob("*"), *self.folder.glob("*/*")]
        return sorted(path.relative_to(self.folder).as_posix() for path in paths if path.is_file())

    def text(self, name: str) -> str | None:
        path = self.find(name)
        try:
            return path.read_text(encoding="utf-8-sig") if path else None
        except UnicodeDecodeError as error:
            raise QuantkitError(f"{name} in {self} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error

    def json(self, name: str) -> dict[str, Any]:
        """A JSON file's object, or an empty one if there is no such file."""
        text = self.text(name)
        try:
            content = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise QuantkitError(f"{name} in {self} is not valid JSON: {error}. Repair or replace it.") from error
        if not isinstance(content, dict):
            raise QuantkitError(f"{name} in {self} must hold a JSON object.")
        if content:
            require_kind(content, SKETCHES.get(name, dict), f"{name} in {self}")
        return content


class NoFiles(Files):
    """A model that is known by name alone."""

    def __init__(self, hub_id: str) -> None:
        super().__init__(Path())
        self.hub_id = hub_id

    def find(self, name: str) -> Path | None:
        return None


class HubFiles(Files):
    """One commit of a Hub repository, downloaded into the Hub's cache as its files are asked for."""

    def __init__(self, hub_id: str, revision: str | None) -> None:
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url
        from huggingface_hub.utils import httpx

        # Settled once: a connection that drops later must not make a file look absent.
        self.hub_id, self._offline = hub_id, False
        try:
            get_hf_file_metadata(hf_hub_url(hub_id, "config.json", revision=revision))
        except (errors.OfflineModeIsEnabled, httpx.TransportError):
            self._offline = True
        except (errors.HfHubHTTPError, errors.HFValidationError):
            pass  # the download explains it, or finds the file in the cache
        config = self._download("config.json", revision)
        if config is None:
            at = f" at revision {revision}" if revision else ""
            reason = (
                "it is not in the cache, and the Hub cannot be reached"
                if self._offline
                else "the Hub has no such model"
            )
            raise QuantkitError(f"{hub_id} is not a folder, and {reason}{at}. Check the spelling and the network.")
        if self._offline:
            log.warning(f"The Hub cannot be reached, so only the cached files of {self} are used.")
        super().__init__(config.parent)

    def find(self, name: str) -> Path | None:
        return super().find(name) or self._download(name, self.folder.name)

    def remote_header(self, shard: str) -> dict[str, Any] | None:
        from huggingface_hub import errors, parse_safetensors_file_metadata
        from huggingface_hub.utils import httpx

        if self._offline or super().find(shard):
            return None
        try:
            found = parse_safetensors_file_metadata(str(self), shard, revision=self.folder.name)
        except errors.EntryNotFoundError:
            return None
        except (httpx.HTTPError, errors.SafetensorsParsingError) as error:
            if isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404:
                return None
            raise QuantkitError(f"Cannot fetch the header of {shard} of {self}. Run the same command again.") from error
        return {name: asdict(tensor) for name, tensor in found.tensors.items()}

    def names(self) -> list[str]:
        from huggingface_hub import errors, list_repo_files
        from huggingface_hub.utils import httpx

        if not self._offline:
            with suppress(errors.HfHubHTTPError, httpx.TransportError):
                return [name for name in list_repo_files(str(self), revision=self.folder.name) if name.count("/") < 2]
        return super().names()

    def _download(self, name: str, revision: str | None) -> Path | None:
        from huggingface_hub import errors, hf_hub_download
        from huggingface_hub.utils import httpx

        try:
            return Path(hf_hub_download(str(self), name, revision=revision, local_files_only=self._offline))
        except (errors.EntryNotFoundError, errors.HFValidationError, httpx.HTTPError) as error:
            answer = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            status = answer.response.status_code if isinstance(answer, errors.HfHubHTTPError) else None
            if isinstance(answer, errors.GatedRepoError):
                raise QuantkitError(
                    f"{self} is gated. Accept its terms on its Hub page, then run `hf auth login` or set HF_TOKEN."
                ) from error
            if status in (401, 403):
                raise QuantkitError(
                    f"{self} is not a folder, and the Hub does not serve it (HTTP {status}). Check the spelling. If "
                    "it is gated or private, get access on its Hub page, then run `hf auth login` or set HF_TOKEN."
                ) from error
            if (
                self._offline
                or status == 404
                or isinstance(answer, errors.EntryNotFoundError | errors.HFValidationError)
            ):
                return None
            failure = f"HTTP {status}" if status else "the connection failed"
            raise QuantkitError(f"Cannot fetch {name} of {self}: {failure}. Run the same command again.") from error


def locate(location: Location, revision: str | None = None) -> Files:
    path = user_path(location)
    if path.is_dir():
        if revision:
            raise QuantkitError(f"--revision applies to Hub ids, and {location} is a folder.")
        if not (path / "config.json").is_file():
            if (path / "adapter_config.json").is_file():
                raise QuantkitError(f"{location} is an adapter. Give its base as the model, and this as --adapter.")
            raise QuantkitError(
                f"{location} has no config.json, so it is not a model's folder. If a quantkit run was writing it, "
                "run that command again."
            )
        return Files(path)
    if path.suffix == ".gguf":
        raise QuantkitError("quantkit writes GGUF but does not read it. Run it with llama.cpp, or pass its source.")
    if path.exists():
        raise QuantkitError(f"{location} is a file. Pass the folder that holds config.json and the weights.")
    if not isinstance(location, str) or not HUB_ID.fullmatch(location):
        raise QuantkitError(f"There is no folder {location}, and that is not a Hub id such as owner/name.")
    return HubFiles(preset.hub_id if (preset := find_preset(location)) else location, revision)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
