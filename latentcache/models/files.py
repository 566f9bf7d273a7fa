"""Find a model's files, in a folder or in a repository on the Hugging Face Hub."""

import json
import os
import re
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from latentcache.errors import LatentCacheError, MissingError, UsageError, cause_of
from latentcache.storage.retries import Retrier, http_status, is_transient

_ON_THE_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/\w[^/]*)*)/?")


class HubUnreachableError(LatentCacheError):
    """The Hub did not answer, and the files have not been downloaded before."""


class HubRefusalError(LatentCacheError):
    """The repository is gated, and this user has not been let in."""


class Folder:
    """Files on this machine. `option` is the flag that names them, for messages."""

    def __init__(self, location: str, option: str) -> None:
        self.location, self.option = location, option

    def find(self, name: str) -> Path | None:
        """Return the file at this path below the location, if there is one. For "", that is the location itself."""
        path = Path(self.location, name).expanduser()
        return path if path.is_file() else None

    def on_disk(self, name: str) -> Path | None:
        """Return the file if it is on this machine. No server is asked."""
        return self.find(name)

    def lacks(self, what: str) -> LatentCacheError:
        """Return the error to raise when `find` did not give what was needed."""
        return MissingError(f"{self.location} has no {what}. Check {self.option}.")

    def weights(self, folder: str, stem: str) -> list[Path]:
        """Return a component's safetensors files, whole or in shards. Full precision is preferred."""
        for variant in ("", ".fp16", ".bf16"):
            if whole := self.find(f"{folder}{stem}{variant}.safetensors"):
                return [whole]
            if index := self.find(f"{folder}{stem}.safetensors.index{variant}.json"):
                names = sorted({Path(str(name)).name for name in read_json(index).get("weight_map", {}).values()})
                return [self.need(folder + name) for name in names]
        raise self.lacks(f"{folder}{stem}.safetensors (.bin and .ckpt files can run code, and are never read)")

    def need(self, name: str) -> Path:
        """Return the file that `find` gives, or raise an error that says why there is none."""
        if path := self.find(name):
            return path
        raise self.lacks(name or "such file")


class Repository(Folder):
    """Files on the Hub, downloaded when found. If the Hub cannot be reached, the ones downloaded before are used."""

    def __init__(self, location: str, option: str, repo: str, inside: str) -> None:
        super().__init__(location, option)
        self._repo, self._inside = repo, inside
        self._failure: LatentCacheError | None = None
        self._exists = False
        self._retrier = Retrier(f"Run `hf auth login` for a larger quota, or give {option} a local copy.")

    def find(self, name: str) -> Path | None:
        name = f"{self._inside}/{name}".strip("/")
        action = f"download {name} from {self._repo}"
        try:
            return self._retrier.run(lambda: self._fetch(name), action)
        except UsageError:
            raise
        except LatentCacheError as error:  # the retries have run out
            raise HubUnreachableError(str(error)) from error
        except Exception as error:
            raise LatentCacheError(f"Cannot {action}: {cause_of(error)}. Run the command again to resume.") from error

    def on_disk(self, name: str) -> Path | None:
        import huggingface_hub as hub

        known = hub.try_to_load_from_cache(self._repo, f"{self._inside}/{name}".strip("/"))
        return Path(known) if isinstance(known, str) else None

    def _fetch(self, name: str) -> Path | None:
        """Return the newest copy of a file, or None if there is none. Raise a failure that is worth waiting out."""
        import huggingface_hub as hub
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        known = hub.try_to_load_from_cache(self._repo, name)  # a path, a mark for a missing file, or None
        downloaded = Path(known) if isinstance(known, str) else None
        if self._failure:
            return downloaded
        try:
            # Asking first spares the half minute that a download spends on retries when there is no network.
            commit = hub.get_hf_file_metadata(hub.hf_hub_url(self._repo, name)).commit_hash
        except EntryNotFoundError:
            self._exists = True
            if known is None:
                with suppress(Exception):  # it fails, and leaves that mark
                    hub.hf_hub_download(self._repo, name)
            return None
        except Exception as error:  # the HTTP library, and so its exceptions, differ between releases of the client
            is_there = self._exists or http_status(error) == HTTPStatus.TOO_MANY_REQUESTS
            if not (is_there and is_transient(error)):
                self._failure = self._explain(error)
            elif known is None:  # to go on without the file could change a tokenizer or a processor
                raise
            return downloaded
        self._exists = True
        if downloaded and commit in downloaded.parts:
            return downloaded
        try:
            return Path(hub.hf_hub_download(self._repo, name))
        except LocalEntryNotFoundError as error:  # the client's word for any failure of its first request
            raise error.__cause__ or error from None

    def lacks(self, what: str) -> LatentCacheError:
        return self._failure or (super().lacks(what) if self._exists else self._unknown())

    def _explain(self, error: Exception) -> LatentCacheError | None:
        """Return the error to report for a failed request, or None if only a file may be missing."""
        from huggingface_hub.errors import (
            GatedRepoError,
            HFValidationError,
            OfflineModeIsEnabled,
            RepositoryNotFoundError,
        )

        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, RepositoryNotFoundError | HFValidationError) and not isinstance(error, GatedRepoError):
            return self._unknown()
        if status in (401, 403):
            return HubRefusalError(
                f"{self._repo} is gated. Accept its terms at https://huggingface.co/{self._repo} and run "
                f"`hf auth login` (or set HF_TOKEN), or give {self.option} a local copy."
            )
        if status == 404:
            return None  # a mirror does not say whether the file or the repository is missing
        cause = "offline mode is on" if isinstance(error, OfflineModeIsEnabled) else cause_of(error)
        return HubUnreachableError(
            f"Cannot reach the Hugging Face Hub ({cause}), and {self.location} is neither downloaded "
            f"nor a local path. Check the network and HF_HUB_OFFLINE, or give {self.option} a local copy."
        )

    def _unknown(self) -> MissingError:
        return MissingError(
            f"{self.location} is not a local path, and the Hugging Face Hub has no such model. "
            f"Check {self.option}; for a private repository, run `hf auth login`."
        )


def locate(location: str | os.PathLike[str], option: str) -> Folder:
    """Return the path if it exists, or else `owner/name[/path]` on the Hub. `option` is the flag that named it."""
    text = os.fspath(location)
    if text and os.path.exists(os.path.expanduser(text)):
        return Folder(text, option)
    match = _ON_THE_HUB.fullmatch(text) if isinstance(location, str) else None
    if not match or match[1].endswith(".safetensors"):
        raise MissingError(f"'{text}' does not exist. Give {option} a path, or a repository as owner/name.")
    return Repository(text, option, match[1], match[2])


def locations_of(location: object) -> list[str]:
    """List the paths or repositories in an option that takes one or several. None, or a loaded model, has none."""
    several = location if isinstance(location, list | tuple) else [location]
    return [os.fspath(each) for each in several if isinstance(each, str | os.PathLike)]


def read_json(path: Path) -> dict[str, Any]:
    """Read a model's configuration file."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise LatentCacheError(f"Cannot read {path}: {cause_of(error)}. Download the model again.") from error
    if not isinstance(value, dict):
        raise LatentCacheError(f"{path} is not a model's configuration. Download the model again.")
    return value
