"""One attempt at each operation on each kind of remote store. Retries and messages belong to `RemoteStorage`."""

import logging
import os
import posixpath
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar
from urllib.parse import quote

import fsspec
from fsspec import AbstractFileSystem
from fsspec.asyn import get_loop, sync
from fsspec.core import url_to_fs

from latentcache.errors import LatentCacheError, UsageError, require
from latentcache.storage.base import StoredFile
from latentcache.storage.retries import Hedger

if TYPE_CHECKING:
    from aiohttp import ClientTimeout
    from s3fs import S3FileSystem

logger = logging.getLogger(__name__)

CONNECT_SECONDS = 10
SILENCE_SECONDS = 30  # without a byte from the server; a large transfer may take as long as it needs
WRITER = "latentcache-writer"  # object metadata by which a writer knows its own object

# fsspec fixes only a file's name, size and type. These are the keys that its file systems give to the rest.
_TIME_KEYS = ("mtime", "last_modified", "LastModified", "created")
_ETAG_KEYS = ("etag", "ETag", "blob_id", "xet_hash")

T = TypeVar("T")

# For S3:
CONNECTIONS = 64
LARGEST_PUT = 1 << 30  # S3 takes 5 GB, but a request that fails begins again
PART_BYTES = 64 << 20  # held in memory, one at a time
MAX_PARTS = 10_000


class Retry(Protocol):
    def __call__(self, request: Callable[[], T], /) -> T:
        """Make one request until it succeeds."""


class Backend(ABC):
    """Files under one root. A store that can only be read leaves the other methods as they are."""

    credentials: str  # the remedy for a denied request
    listable = True
    writable = False
    has_conditional_put = False

    @abstractmethod
    def __init__(self, root: str) -> None: ...

    @abstractmethod
    def read(self, name: str, start: int, stop: int) -> bytes: ...

    def require_file(self, name: str) -> None:
        """Raise unless the file exists."""
        self.read(name, 0, 1)

    def entries(self, folder: str, retry: Retry) -> Iterator[StoredFile]:
        """Yield the files below `folder`, which is empty or ends in a slash."""
        raise NotImplementedError

    def put(self, name: str, data: bytes, writer: str | None = None) -> None:
        """Upload a file. With `writer`, only if it is absent, and marked as that writer's."""
        raise NotImplementedError

    def was_put(self, name: str, data: bytes, writer: str) -> bool:
        """Return whether the file is the one that `put` was given with these arguments."""
        raise NotImplementedError

    def upload(self, name: str, path: Path, retry: Retry) -> None:
        """Upload a file of any size, without holding it in memory."""
        raise NotImplementedError

    def delete(self, name: str) -> None:
        raise NotImplementedError


class AsyncBackend(Backend):
    """A store whose reads run in fsspec's event loop, where one that hangs can be overtaken and cancelled."""

    def __init__(self, root: str) -> None:
        self._url, self._hedger = root, Hedger(partial(sync, get_loop()))

    @abstractmethod
    async def _read(self, name: str, start: int, stop: int) -> bytes: ...

    def read(self, name: str, start: int, stop: int) -> bytes:
        return self._hedger.read(partial(self._read, name, start, stop), stop - start, f"{self._url}/{name}")


def _stored_file(name: str, details: Mapping[str, Any]) -> StoredFile:
    """Read a row of an fsspec listing. A file of unknown age counts as new, so that `gc` errs towards keeping it."""
    modified = next(filter(None, map(details.get, _TIME_KEYS)), None)
    if isinstance(modified, datetime):
        modified = modified.timestamp()
    elif not isinstance(modified, int | float):
        modified = time.time()
    etag = next(filter(None, map(details.get, _ETAG_KEYS)), None)
    return StoredFile(name, details["size"], modified, etag)


def _files_below(root: str, folder: str, found: Mapping[str, Mapping[str, Any]]) -> Iterator[StoredFile]:
    """Yield what fsspec's `find` gave for a folder, less any file of the folder's name. `root` ends in a slash."""
    for path, details in found.items():
        if path.startswith(root + folder):
            yield _stored_file(path.removeprefix(root), details)


def _bucket_and_prefix(root: str) -> tuple[str, str]:
    """Split an address into its bucket, and a prefix that is empty or ends in a slash."""
    _, _, path = root.partition("://")
    bucket, _, prefix = f"{path}/".partition("/")
    return bucket, prefix


def _http_timeout() -> "ClientTimeout":
    aiohttp = require("aiohttp", "http", "Reading over HTTP")
    return aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS)


class S3(AsyncBackend):
    """Amazon S3, and the servers that speak its protocol."""

    credentials = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, and the bucket's policy."
    writable = True
    has_conditional_put = True

    def __init__(self, root: str) -> None:
        super().__init__(root)
        self._bucket, self._prefix = _bucket_and_prefix(root)
        self._fs = _connect_to_s3()
        if not self._fs.anon and sync(get_loop(), self._has_no_credentials):
            self._fs = _connect_to_s3(anon=True)

    async def _has_no_credentials(self) -> bool:
        await self._fs.set_session()
        return not self._fs.key and await self._fs.session.get_credentials() is None

    def _path(self, name: str) -> str:
        return f"{self._bucket}/{self._prefix}{name}"

    def _call(self, method: str, **arguments: object) -> dict[str, Any]:
        return self._fs.call_s3(method, Bucket=self._bucket, **self._fs.req_kw, **arguments)

    async def _read(self, name: str, start: int, stop: int) -> bytes:
        return await self._fs._cat_file(self._path(name), start=start, end=stop)

    def require_file(self, name: str) -> None:
        self._writer(name)

    def entries(self, folder: str, retry: Retry) -> Iterator[StoredFile]:
        # A source may have many millions of objects. s3fs's `find` holds 1 kB for each, and one failed page undoes it.
        first_page = partial(self._call, "list_objects_v2", Prefix=self._prefix + folder)
        page = retry(first_page)
        while True:
            for row in page.get("Contents", []):
                name = row["Key"].removeprefix(self._prefix)
                yield StoredFile(name, row["Size"], row["LastModified"].timestamp(), row.get("ETag"))
            if not page.get("IsTruncated"):
                return
            page = retry(partial(first_page, ContinuationToken=page["NextContinuationToken"]))

    def put(self, name: str, data: bytes, writer: str | None = None) -> None:
        condition = {"IfNoneMatch": "*", "Metadata": {WRITER: writer}} if writer else {}
        self._call("put_object", Key=self._prefix + name, Body=data, **condition)

    def was_put(self, name: str, data: bytes, writer: str) -> bool:
        return self._writer(name) == writer

    def _writer(self, name: str) -> str | None:
        metadata = self._call("head_object", Key=self._prefix + name).get("Metadata", {})
        return {key.lower(): value for key, value in metadata.items()}.get(WRITER)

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
        begun = retry(partial(self._call, "create_multipart_upload", Key=key, Metadata={WRITER: writer}))
        call = partial(self._call, Key=key, UploadId=begun["UploadId"])
        part_bytes = max(PART_BYTES, ceil(path.stat().st_size / MAX_PARTS))
        parts: list[dict[str, int | str]] = []

        def complete() -> None:
            try:
                call("complete_multipart_upload", MultipartUpload={"Parts": parts})
            except FileNotFoundError:  # the reply to an earlier attempt may have been lost
                if self._writer(name) != writer:
                    raise

        try:
            with path.open("rb") as file:
                while data := file.read(part_bytes):
                    number = len(parts) + 1
                    reply = retry(partial(call, "upload_part", PartNumber=number, Body=data))
                    parts.append({"PartNumber": number, "ETag": reply["ETag"]})
            retry(complete)
        except BaseException:
            with suppress(Exception):  # the first error is the one to report
                call("abort_multipart_upload")
            raise

    def delete(self, name: str) -> None:
        self._fs.rm_file(self._path(name))


def _connect_to_s3(**options: bool) -> "S3FileSystem":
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


class Gcs(AsyncBackend):
    """Google Cloud Storage."""

    credentials = "Check GOOGLE_APPLICATION_CREDENTIALS, or run: gcloud auth application-default login"
    writable = True
    has_conditional_put = True

    def __init__(self, root: str) -> None:
        super().__init__(root)
        gcsfs = require("gcsfs", "gcs", "gs://").core
        self._bucket, self._prefix = _bucket_and_prefix(root)
        self._root = f"{self._bucket}/{self._prefix}"
        emulated = {"token": "anon"} if os.environ.get("STORAGE_EMULATOR_HOST") else {}
        self._fs = gcsfs.GCSFileSystem(skip_instance_cache=True, requests_timeout=_http_timeout(), **emulated)

    async def _read(self, name: str, start: int, stop: int) -> bytes:
        return await self._fs._cat_file(self._root + name, start=start, end=stop)

    def require_file(self, name: str) -> None:
        self._writer(name)

    def entries(self, folder: str, retry: Retry) -> Iterator[StoredFile]:
        found = retry(partial(self._fs.find, self._root + folder, detail=True, update_cache=False))
        return _files_below(self._root, folder, found)

    def put(self, name: str, data: bytes, writer: str | None = None) -> None:
        condition = {"mode": "create", "metadata": {WRITER: writer}} if writer else {}
        self._fs.pipe_file(self._root + name, data, **condition)

    def was_put(self, name: str, data: bytes, writer: str) -> bool:
        return self._writer(name) == writer

    def _writer(self, name: str) -> str | None:
        reply = self._fs.call("GET", "b/{}/o/{}", self._bucket, self._prefix + name, json_out=True)
        return reply.get("metadata", {}).get(WRITER)

    def upload(self, name: str, path: Path, retry: Retry) -> None:
        retry(partial(self._fs.put_file, str(path), self._root + name))  # a resumable upload, in chunks

    def delete(self, name: str) -> None:
        self._fs.rm_file(self._root + name)


class Http(AsyncBackend):
    """A web server."""

    credentials = "Check that the server lets this client read the file, and that it exists: S3 denies any other."
    listable = False

    def __init__(self, root: str, headers: dict[str, str] | None = None) -> None:
        options = {"timeout": _http_timeout(), "trust_env": True}  # first, since it explains a missing aiohttp
        from fsspec.implementations.http import HTTPFileSystem

        self._fs = HTTPFileSystem(skip_instance_cache=True, client_kwargs=options)
        super().__init__(root)
        self._headers = {"Accept-Encoding": "identity", **(headers or {})}
        self._warned = False

    async def _read(self, name: str, start: int, stop: int) -> bytes:
        # fsspec's own range read takes whatever comes back, be it the whole file.
        session, url = await self._fs.set_session(), f"{self._url}/{quote(name)}"
        async with session.get(url, headers={**self._headers, "Range": f"bytes={start}-{stop - 1}"}) as reply:
            reply.raise_for_status()
            position = start if reply.status == 206 else 0
            if position < start and not self._warned:
                self._warned = True
                logger.warning("%s ignores range requests, so every read downloads the file's start again.", self._url)
            parts = []
            while position < stop and (chunk := await reply.content.readany()):
                parts.append(chunk[max(start - position, 0) : stop - position])
                position += len(chunk)
            return b"".join(parts)


class Hub(Http):
    """The Hugging Face Hub: a web server that can also be listed."""

    credentials = "Accept the repository's terms if it is gated, and set HF_TOKEN or run: hf auth login"
    listable = True

    def __init__(self, root: str) -> None:
        from huggingface_hub import HfFileSystem
        from huggingface_hub.utils import build_hf_headers

        self._hub = HfFileSystem(endpoint=os.environ.get("HF_ENDPOINT"), skip_instance_cache=True)
        self._folder = self._hub.resolve_path(root.removeprefix("hf://")).unresolve()
        # The hub gives download addresses for files only, and asks the server about each. One is enough.
        super().__init__(self._hub.url(f"{self._folder}/_").removesuffix("/_"), build_hf_headers())

    def entries(self, folder: str, retry: Retry) -> Iterator[StoredFile]:
        path = f"{self._folder}/{folder}".rstrip("/")
        found: Any = retry(partial(self._hub.find, path, detail=True, refresh=True))  # its type hangs on `detail`
        return _files_below(f"{self._folder}/", folder, found)


class Generic(Backend):
    """Any other store for which fsspec has a file system, through the calls that all of those offer."""

    credentials = "Check the settings of the protocol's fsspec plug-in, and the store's permissions."
    writable = True

    def __init__(self, root: str) -> None:
        self._connect = partial(url_to_fs, root, skip_instance_cache=True)
        fs, path = self._connect()
        self._root = f"{path.rstrip('/')}/"
        self._idle: list[AbstractFileSystem] = [fs]

    @contextmanager
    def _connection(self) -> Iterator[AbstractFileSystem]:
        """Lend a file system for one request, since some are a single socket. One that fails is not used again."""
        try:
            fs = self._idle.pop()
        except IndexError:
            fs, _ = self._connect()
        fs.invalidate_cache()  # other processes write too
        try:
            yield fs
        except (FileNotFoundError, FileExistsError):  # an answer, not a failure
            self._idle.append(fs)
            raise
        self._idle.append(fs)

    def read(self, name: str, start: int, stop: int) -> bytes:
        with self._connection() as fs:
            return fs.cat_file(self._root + name, start=start, end=stop)

    def require_file(self, name: str) -> None:
        with self._connection() as fs:
            if fs.info(self._root + name)["type"] == "directory":  # fsspec's `exists` takes any failure for a no
                raise FileNotFoundError(name)

    def entries(self, folder: str, retry: Retry) -> Iterator[StoredFile]:
        # fsspec's `find` and `walk` leave out a folder whose listing fails, so an outage would shrink a dataset.
        for details in retry(partial(self._children, folder)):
            name = folder + posixpath.basename(details["name"].rstrip("/"))
            if details["type"] == "directory":
                yield from self.entries(f"{name}/", retry)
            else:
                yield _stored_file(name, details)

    def _children(self, folder: str) -> list[dict[str, Any]]:
        path = self._root + folder
        with self._connection() as fs:
            try:
                listed = fs.ls(path, detail=True)
            except (FileNotFoundError, NotADirectoryError):
                return []
        return [details for details in listed if details["name"].strip("/") != path.strip("/")]

    def put(self, name: str, data: bytes, writer: str | None = None) -> None:
        with self._connection() as fs:
            path = self._with_folder(fs, name)
            if writer:
                fs.pipe_file(path, data, mode="create")
            else:
                fs.pipe_file(path, data)

    def was_put(self, name: str, data: bytes, writer: str) -> bool:
        """Compare the bytes, since there is nowhere to note the writer."""
        return self.read(name, 0, len(data) + 1) == data

    def upload(self, name: str, path: Path, retry: Retry) -> None:
        def whole() -> None:
            with self._connection() as fs:
                fs.put_file(str(path), self._with_folder(fs, name))

        retry(whole)

    def _with_folder(self, fs: AbstractFileSystem, name: str) -> str:
        """Return the path of a file to write, in a folder that exists."""
        path = self._root + name
        make_folder = partial(fs.makedirs, posixpath.dirname(path), exist_ok=True)
        # FTP and SFTP look first and then make, so at each level another writer may come in between.
        for _ in range(name.count("/")):
            with suppress(Exception):  # the last attempt reports a real failure
                make_folder()
                return path
            fs.invalidate_cache()
        make_folder()
        return path

    def delete(self, name: str) -> None:
        self.require_file(name)  # FTP reports a missing file as it does a refusal
        with self._connection() as fs:
            fs.rm_file(self._root + name)


OWN_PROTOCOLS: dict[str, type[Backend]] = {
    "s3": S3,
    "s3a": S3,
    "gs": Gcs,
    "gcs": Gcs,
    "hf": Hub,
    "http": Http,
    "https": Http,
}


def backend_of(url: str) -> type[Backend]:
    """Return the class that serves an address. No connection is made."""
    scheme, _, path = url.partition("://")
    if not (scheme and path.strip("/")):
        raise UsageError(f"Cannot open {url}. Give a path, or a whole address such as s3://bucket/folder.")
    if scheme in OWN_PROTOCOLS:
        return OWN_PROTOCOLS[scheme]
    if "::" in url:
        raise UsageError(f"Cannot open {url}: it is a chain of addresses. Give the store's own address.")
    try:
        fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise UsageError(
            f"Cannot open {url}: fsspec knows no protocol {scheme!r}. "
            "Give a path or an address such as s3://bucket/folder, or install the protocol's fsspec plug-in."
        ) from None
    except ImportError as error:  # fsspec's message names the package
        raise LatentCacheError(f"{scheme}:// needs an fsspec plug-in ({error.__cause__}). {error}.") from error
    return Generic
