"""Amazon S3, and the servers that speak its protocol."""

import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsspec.asyn import get_loop, sync

from latentcache.errors import require
from latentcache.storage.base import StoredFile
from latentcache.storage.protocols.base import (
    CONNECT_SECONDS,
    SILENCE_SECONDS,
    WRITER,
    Protocol,
    Retry,
    bucket_and_prefix,
)

if TYPE_CHECKING:
    from s3fs import S3FileSystem

CONNECTIONS = 64
LARGEST_PUT = 1 << 30  # S3 takes 5 GB, but a request that fails begins again
PART_BYTES = 64 << 20  # held in memory, one at a time
MAX_PARTS = 10_000


class S3(Protocol):
    credentials = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, and the bucket's policy."
    writable = True
    has_conditional_put = True

    def __init__(self, root: str) -> None:
        self._bucket, self._prefix = bucket_and_prefix(root)
        self._fs = _connect()
        if not self._fs.anon and sync(get_loop(), self._has_no_credentials):
            self._fs = _connect(anon=True)

    async def _has_no_credentials(self) -> bool:
        await self._fs.set_session()
        return not self._fs.key and await self._fs.session.get_credentials() is None

    def _path(self, name: str) -> str:
        return f"{self._bucket}/{self._prefix}{name}"

    def _call(self, method: str, **arguments: object) -> dict[str, Any]:
        return self._fs.call_s3(method, Bucket=self._bucket, **self._fs.req_kw, **arguments)

    def read(self, name: str, start: int, stop: int) -> bytes:
        return self._fs.cat_file(self._path(name), start=start, end=stop)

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


def _connect(**options: bool) -> "S3FileSystem":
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
