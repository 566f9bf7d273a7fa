"""A real S3 server on loopback. A test module takes it with `from tests.minio import minio  # noqa: F401`."""

import os
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPException

import pytest

from tests.support import ROOT, unavailable

USER, PASSWORD = "testing", "testing-password"


def find_minio():
    local = ROOT / ".venv/minio/bin/minio"
    return os.environ.get("MINIO") or (str(local) if local.exists() else shutil.which("minio"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Minio:
    def __init__(self, program, folder):
        self.program, self.folder, self.port, self.process = program, folder, free_port(), None
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_SESSION_TOKEN": "",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self):
        settings = {
            "MINIO_ROOT_USER": USER,
            "MINIO_ROOT_PASSWORD": PASSWORD,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",  # or it asks its maker for a newer version
        }
        arguments = ["--quiet", "--address", f"127.0.0.1:{self.port}", "--certs-dir", self.folder / "certs"]
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                [self.program, "server", *arguments, self.folder / "data"],
                env={**os.environ, **settings},
                stdout=log,
                stderr=log,
            )
        deadline = time.monotonic() + 120
        while not self._ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"MinIO did not start: {(self.folder / 'log').read_text()}")
            time.sleep(0.05)

    def _ready(self):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=5)
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        except (OSError, HTTPException):
            return False
        finally:
            connection.close()

    def stop(self):
        """Kill the server, in the middle of whatever it is doing."""
        self.process.kill()
        self.process.wait()

    def restart(self, down_for=0.0):
        self.stop()
        time.sleep(down_for)
        self.start()

    def bucket(self):
        """The s3:// address of a new, empty bucket."""
        import s3fs

        name = f"test-{uuid.uuid4().hex[:12]}"
        fs = s3fs.S3FileSystem(key=USER, secret=PASSWORD, endpoint_url=self.environment["AWS_ENDPOINT_URL"])
        fs.call_s3("create_bucket", Bucket=name)
        return f"s3://{name}"


@contextmanager
def running_minio(program, folder):
    """A server that this process, and those it starts, reach through the usual AWS variables."""
    server = Minio(program, folder)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        server.start()
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    """`minio.bucket()` makes a bucket; `stop()`, `start()` and `restart()` keep its objects."""
    with running_minio(find_minio() or unavailable("MinIO"), tmp_path_factory.mktemp("minio")) as server:
        yield server
