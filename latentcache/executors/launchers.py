"""This process's place in a job that torchrun or srun started, and the key-value store where the job's ranks meet."""

import json
import logging
import os
import re
import socket
import sys
import tempfile
import zlib
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from latentcache.errors import LatentCacheError, UsageError
from latentcache.executors.tasks import usable_cores
from latentcache.storage import Location, open_storage

if TYPE_CHECKING:
    from torch.distributed import TCPStore

log = logging.getLogger(__name__)

_TORCHRUN = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}
_PORTS = range(20_000, 30_000)  # below those that Linux hands out by itself


@dataclass(frozen=True)
class Launch:
    rank: int
    world: int
    local_rank: int
    cores: int  # this rank's share
    host: str
    port: int
    hosts_store: bool


def is_launched(cache: Location, timeout: float) -> bool:
    """Whether other ranks run this command too, and should share its work."""
    if _number("WORLD_SIZE", 1) > 1 and _by_torchrun():
        return True
    launch = _by_srun()
    return launch is not None and _tasks_share_the_work(launch, cache, timeout)


def find_launch() -> Launch:
    launches = list(filter(None, [_by_torchrun(), _by_srun()]))
    if not launches:
        missing = ", ".join(sorted(_TORCHRUN - os.environ.keys()))
        raise UsageError(f"--executor torchrun needs {missing}. Launch with torchrun, or with srun and several tasks.")
    return next((launch for launch in launches if launch.world > 1), launches[0])


@cache  # a store that rank 0 hosts lasts only as long as this object
def connect(launch: Launch, timeout: float) -> "TCPStore":
    import torch
    from torch.distributed import DistError, TCPStore

    host, port = launch.host, launch.port
    listener = _loopback_socket(host, port) if launch.hosts_store else None
    # torch for Windows is built without libuv, and 2.6's libuv server refuses a socket.
    use_libuv = os.name != "nt" and (listener is None or torch.__version__ >= "2.13")
    try:
        return TCPStore(
            host,
            port,
            is_master=launch.hosts_store,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener,
            use_libuv=use_libuv,
        )
    except DistError as error:
        raise LatentCacheError(f"Rank 0 does not answer at {host}:{port}. Check that it was started.") from error


def first_host(nodes: str) -> str:
    """The first name in one of Slurm's lists, such as `gpu[03-05,09],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _by_torchrun() -> Launch | None:
    if not os.environ.keys() >= _TORCHRUN:
        return None
    rank = _number("RANK")
    return Launch(
        rank,
        _number("WORLD_SIZE"),
        _number("LOCAL_RANK", 0),
        max(1, usable_cores() // _number("LOCAL_WORLD_SIZE", 1)),
        os.environ["MASTER_ADDR"],
        _number("MASTER_PORT"),
        hosts_store=rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
    )


def _by_srun() -> Launch | None:
    world = _number("SLURM_STEP_NUM_TASKS", 1)  # a batch script has SLURM_NTASKS too, but is one process
    if world < 2:
        return None
    rank, nodes = _number("SLURM_PROCID"), _number("SLURM_STEP_NUM_NODES", 1)
    host = first_host(os.environ.get("SLURM_STEP_NODELIST", "")) if nodes > 1 else "127.0.0.1"
    step = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
    return Launch(
        rank,
        world,
        _number("SLURM_LOCALID", 0),
        _number("SLURM_CPUS_PER_TASK", max(1, usable_cores() * nodes // world)),
        os.environ.get("MASTER_ADDR", host),
        _number("MASTER_PORT", _PORTS[zlib.crc32(step.encode()) % len(_PORTS)]),
        hosts_store=rank == 0,
    )


def _tasks_share_the_work(launch: Launch, cache: Location, timeout: float) -> bool:
    """srun's tasks may also each have a dataset of their own, or fill a cache on their own node's disk."""
    from torch.distributed import DistError

    command = [os.getcwd(), *sys.argv[1:]]
    try:
        store = connect(launch, timeout)
        if launch.rank == 0:
            return _invite(store, launch.world, command, cache)
        theirs, marker = json.loads(store.get("latentcache/srun/0"))
        joins = theirs == command and (marker is None or os.path.exists(marker))
        store.set(f"latentcache/srun/{launch.rank}", json.dumps(joins))
        return joins
    except (LatentCacheError, DistError):
        failure = f"Task {launch.rank} of {launch.world} met no other at {launch.host}:{launch.port} in {timeout:g} s."
    # A script may run the command on some tasks only. Without a script, every task runs it.
    if launch.rank and _number("SLURM_TASK_PID", os.getpid()) == os.getpid():
        raise LatentCacheError(
            f"{failure} Set MASTER_ADDR and MASTER_PORT to where task 0 can be reached, "
            "or pass --executor processes if each task is to work alone."
        )
    log.warning("%s It works alone; --executor processes spares the wait.", failure)
    return False


def _invite(store: "TCPStore", world: int, command: list[str], cache: Location) -> bool:
    """Show the other tasks this command, and a file beside the cache that they see only if they share its disk."""
    from torch.distributed import DistError

    storage, marker = open_storage(cache), None
    answers = [f"latentcache/srun/{rank}" for rank in range(1, world)]
    with ExitStack() as stack:
        if not storage.remote:
            folder = next(folder for folder in Path(storage.root, "_").parents if folder.is_dir())
            with suppress(OSError):  # read-only
                marker = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix=".latentcache-")).name
        store.set("latentcache/srun/0", json.dumps([command, marker]))
        try:
            store.wait(answers)
        except DistError:
            answers = [key for key in answers if store.check([key])]
            if not answers:
                raise
    return any(json.loads(store.get(key)) for key in answers)


def _loopback_socket(host: str, port: int) -> int | None:
    """The store listens on every interface by default, which a job on one machine does not need."""
    with suppress(OSError):  # in use: this process already hosts a store there
        return socket.create_server((host, port)).detach() if host.startswith("127.") else None
    return None


def _number(name: str, default: int | None = None) -> int:
    value = os.environ.get(name, str(default))
    if not value.isdecimal():
        raise UsageError(f"The launcher's variable {name} must be a whole number, not {os.environ.get(name)!r}.")
    return int(value)
