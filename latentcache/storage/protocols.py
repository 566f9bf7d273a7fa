"""One attempt at each operation on each kind of remote store. Retries and messages belong to `remote`."""

import logging
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from fsspec.asyn import get_loop, sync

from latentcache.errors import require
from latentcache.storage.base import StoredFile

logger = logging.getLogger(__name__)

CONNECT_SECONDS = 10
SILENCE_SECONDS = 30  # without a byte from the server; a large transfer may take as long as it needs
CONNECTIONS = 64
LARGEST_PUT = 1 << 30  # S3 takes 5 GB, but a request that fails begins again
PART_BYTES = 64 << 20  # held in memory, one at a time
MAX_PARTS = 10_000
_WRITER = "latentcache-writer"  # object metadata by which a writer knows its own object

T = TypeVar("T")
Page = tuple[list[StoredFile], str | None]
Retry = Callable[[Callable[[], Any]], Any]  # makes one request until it succeeds


class Protocol(ABC):
    """Files under one root. A store that can only be read leaves the other methods as they are."""

    credentials: str  # the remedy for a denied request
    listable = True
    writable = False

    @abstractmethod
    def read(self, name: str, start: int, stop: int) -> bytes: ...

    def touch(self, name: str) -> None:
        """Raise unless the file exists."""
        self.read(name, 0, 1)

    def page(self, folder: str, token: str | None) -> Page:
        """Some of the files below `folder` (empty, or ending in a slash), and the token for the next ones."""
        raise NotImplementedError

    def put(self, name: str, data: bytes, writer: str | None = None) -> None:
        """Upload a file. With `writer`, only if it is absent, and marked as that writer's."""
        raise NotImplementedError

    def upload(self, name: str, path: Path, retry: Retry) -> None:
        """Upload a file of any size, without holding it in memory."""
        raise NotImplementedError

    def writer(self, name: str) -> str | None:
        raise NotImplementedError

    def delete(self, name: str) -> None:
        raise NotImplementedError


class S3(Protocol):
    credentials = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, and the bucket's policy."
    writable = True

    def __init__(self, root: str) -> None:
        self._bucket, _, self._prefix = f"{root.partition('://')[2]}/".partition("/")
        self._fs = self._connect()
        if not self._fs.anon and _run(self._has_no_credentials):
            self._fs = self._connect(anon=True)

    @staticmethod
    def _connect(**options: Any) -> Any:
        fs = require("s3fs", "s3", "s3://").S3FileSystem(
            skip_instance_cache=True,
            use_listings_cache=False,
            config_kwargs={
                "connect_timeout": CONNECT_SECONDS,
                "read_timeout": SILENCE_SECONDS,
                "max_pool_connections": CONNECTIONS,
                "retries": {"total_max_attempts": 1},
            },
            **options,
        )
        fs.retries = 1
        return fs

    async def _has_no_credentials(self) -> bool:
        await self._fs.set_session()
        return not self._fs.key and await self._fs.session.get_credentials() is None

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._fs.call_s3(method, Bucket=self._bucket, **self._fs.req_kw, **arguments)

    def read(self, name: str, start: int, stop: int) -> bytes:
        return self._fs.cat_file(f"{self._bucket}/{self._prefix}{name}", start=start, end=stop)

    def touch(self, name: str) -> None:
        self.writer(name)

    def page(self, folder: str, token: str | None) -> Page:
        following = {"ContinuationToken": token} if token else {}
        reply = self._call("list_objects_v2", Prefix=self._prefix + folder, **following)
        entries = [
            StoredFile(row["Key"][len(self._prefix) :], row["Size"], row["LastModified"].timestamp(), row.get("ETag"))
            for row in reply.get("Contents", [])
        ]
        return entries, reply["NextContinuationToken"] if reply.get("IsTruncated") else None

    def put(self, name: str, data: bytes, writer: str | None = None) -> None:
        condition = {"IfNoneMatch": "*", "Metadata": {_WRITER: writer}} if writer else {}
        self._call("put_object", Key=self._prefix + name, Body=data, **condition)

    def upload(self, name: str, path: Path, retry: Retry) -> None:
        def whole() -> None:
            with path.open("rb") as file:
                self._call("put_object", Key=self._prefix + name, Body=file)

        # One request where possible: a multipart upload leaves billed parts behind when its worker is killed.
        if path.stat().st_size <= LARGEST_PUT:
            retry(whole)
        else:
            self._upload_in_parts(name, path, retry)

    def _upload_in_parts(self, name: str, path: Path, retry: Retry) -> None:
        key, writer = self._prefix + name, uuid.uuid4().hex
        begun = retry(partial(self._call, "create_multipart_upload", Key=key, Metadata={_WRITER: writer}))
        call = partial(self._call, Key=key, UploadId=begun["UploadId"])
        part_bytes = max(PART_BYTES, -(-path.stat().st_size // MAX_PARTS))
        parts: list[dict[str, Any]] = []

        def complete() -> None:
            try:
                call("complete_multipart_upload", MultipartUpload={"Parts": parts})
            except FileNotFoundError:  # the reply to an earlier attempt may have been lost
                if self.writer(name) != writer:
                    raise

        try:
            with path.open("rb") as file:
                for number, data in enumerate(iter(partial(file.read, part_bytes), b""), 1):
                    reply = retry(partial(call, "upload_part", PartNumber=number, Body=data))
                    parts.append({"PartNumber": number, "ETag": reply["ETag"]})
            retry(complete)
        except BaseException:
            with suppress(Exception):  # the first error is the one to report
                call("abort_multipart_upload")
            raise

    def writer(self, name: str) -> str | None:
        metadata = self._call("head_object", Key=self._prefix + name).get("Metadata", {})
        return {key.lower(): value for key, value in metadata.items()}.get(_WRITER)

    def delete(self, name: str) -> None:
        self._call("delete_object", Key=self._prefix + name)


class Gcs(Protocol):
    credentials = "Check GOOGLE_APPLICATION_CREDENTIALS, or run: gcloud auth application-default login"
    writable = True

    def __init__(self, root: str) -> None:
        gcsfs = require("gcsfs", "gcs", "gs://").core
        self._bucket, _, self._prefix = f"{root.partition('://')[2]}/".partition("/")
        emulated = {"token": "anon"} if os.environ.get("STORAGE_EMULATOR_HOST") else {}
        self._fs = gcsfs.GCSFileSystem(skip_instance_cache=True, requests_timeout=_timeout(), **emulated)

    def _path(self, name: str) -> str:
        return f"{self._bucket}/{self._prefix}{name}"

    def read(self, name: str, start: int, stop: int) -> bytes:
        return self._fs.cat_file(self._path(name), start=start, end=stop)

    def touch(self, name: str) -> None:
        self.writer(name)

    def page(self, folder: str, token: str | None) -> Page:
        prefix = self._prefix + folder or None
        reply = self._fs.call("GET", "b/{}/o", self._bucket, prefix=prefix, pageToken=token, json_out=True)
        entries = [
            StoredFile(
                row["name"][len(self._prefix) :],
                int(row["size"]),
                datetime.fromisoformat(row["updated"]).timestamp(),
                row.get("etag"),
            )
            for row in reply.get("items", [])
        ]
        return entries, reply.get("nextPageToken")

    def put(self, name: str, data: bytes, writer: str | None = None) -> None:
        condition = {"mode": "create", "metadata": {_WRITER: writer}} if writer else {}
        self._fs.pipe_file(self._path(name), data, **condition)

    def upload(self, name: str, path: Path, retry: Retry) -> None:
        retry(partial(self._fs.put_file, str(path), self._path(name)))  # a resumable upload, in chunks

    def writer(self, name: str) -> str | None:
        reply = self._fs.call("GET", "b/{}/o/{}", self._bucket, self._prefix + name, json_out=True)
        return reply.get("metadata", {}).get(_WRITER)

    def delete(self, name: str) -> None:
        self._fs.call("DELETE", "b/{}/o/{}", self._bucket, self._prefix + name)


class Http(Protocol):
    credentials = "Check that the server lets this client read the file."
    listable = False

    def __init__(self, root: str, headers: dict[str, str] | None = None) -> None:
        options = {"timeout": _timeout(), "trust_env": True}
        from fsspec.implementations.http import HTTPFileSystem

        self._fs = HTTPFileSystem(skip_instance_cache=True, client_kwargs=options)
        self._root = root
        self._headers = {"Accept-Encoding": "identity", **(headers or {})}
        self._warned = False

    def read(self, name: str, start: int, stop: int) -> bytes:
        return _run(self._get, f"{self._root}/{quote(name)}", start, stop)

    async def _get(self, url: str, start: int, stop: int) -> bytes:
        # fsspec's own range read takes whatever comes back, be it the whole file.
        session = await self._fs.set_session()
        async with session.get(url, headers={**self._headers, "Range": f"bytes={start}-{stop - 1}"}) as reply:
            reply.raise_for_status()
            position = start if reply.status == 206 else 0
            if position < start and not self._warned:
                self._warned = True
                logger.warning("%s ignores range requests, so every read downloads the file's start again.", self._root)
            parts = []
            while position < stop and (chunk := await reply.content.readany()):
                parts.append(chunk[max(start - position, 0) : stop - position])
                position += len(chunk)
            return b"".join(parts)


class Hub(Http):
    credentials = "Accept the repository's terms if it is gated, and set HF_TOKEN or run: hf auth login"
    listable = True

    def __init__(self, root: str) -> None:
        from huggingface_hub import HfFileSystem
        from huggingface_hub.utils import build_hf_headers

        self._hub = HfFileSystem(endpoint=os.environ.get("HF_ENDPOINT"), skip_instance_cache=True)
        self._folder = self._hub.resolve_path(root.partition("://")[2]).unresolve()
        # The hub gives download addresses for files only, and asks the server about each. One is enough.
        super().__init__(self._hub.url(f"{self._folder}/_").removesuffix("/_"), build_hf_headers())

    def page(self, folder: str, token: str | None) -> Page:
        found: Any = self._hub.find(f"{self._folder}/{folder}".rstrip("/"), detail=True, refresh=True)
        entries = [
            StoredFile(path[len(self._folder) + 1 :], row["size"], 0.0, row.get("blob_id") or row.get("xet_hash"))
            for path, row in found.items()
        ]
        return [entry for entry in entries if entry.name.startswith(folder)], None


PROTOCOLS: dict[str, type[S3 | Gcs | Http]] = {"s3": S3, "gs": Gcs, "gcs": Gcs, "hf": Hub, "http": Http, "https": Http}


def _timeout() -> Any:
    aiohttp = require("aiohttp", "http", "Reading over HTTP")
    return aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS)


def _run(function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
    return sync(get_loop(), function, *arguments)
