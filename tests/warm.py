"""A Python that starts at once, because it is forked from one that has imported torch and diffusers.

`python()` stands in for `sys.executable`, which torchrun's ranks inherit. Each use is a real process that imports
latentcache for itself. It is a child of the server, and the process that the test holds relays its streams, signals and
exit status. So use `sys.executable` to test imports, memory, process groups or a `kill -9` from outside.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from functools import cache
from pathlib import Path

LIBRARIES = ["pytest", "torch.distributed.launcher.api", "diffusers.models.autoencoders", "diffusers.models.unets"]
READ_AT_IMPORT = ("PYTHON", "OMP_", "HF_", "TRITON_")  # a process with other such variables starts the slow way


@cache
def python():
    """The program's path. Its server lasts as long as this process."""
    import torch

    if sys.platform != "linux" or torch.cuda.is_available():  # CUDA does not survive a fork
        return sys.executable
    folder = tempfile.TemporaryDirectory(prefix="warm-")
    atexit.register(folder.cleanup)
    program, address = Path(folder.name, "python"), f"{folder.name}/socket"
    program.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", __file__, "relay", address])} "$@"\n')
    program.chmod(0o700)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [sys.executable, "-P", __file__, "serve", str(listener.fileno())],
            env=os.environ | {"PYTHONPATH": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )
    atexit.register(server.communicate)
    return str(program)


def relay(address, *arguments):
    """Have the server run the arguments, and end as they do."""
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"."], [0, 1, 2])
    environment = os.environ | {"PYTHON_EXEC": str(Path(address).with_name("python"))}  # which torchrun reads
    connection.sendall(json.dumps([arguments, os.getcwd(), environment]).encode() + b"\n")
    replies = connection.makefile()
    child = int(replies.readline())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: os.kill(child, number))
    status = int(replies.readline())
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def serve(descriptor):
    listener = socket.socket(fileno=int(descriptor))
    gc.disable()
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                try:
                    listener.close()
                    supervise(connection)
                finally:
                    os._exit(0)
    os._exit(0)


def supervise(connection):
    """Start one process and report its exit status. If its relay is killed, so is it."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    streams = socket.recv_fds(connection, 1, 3)[1]
    with connection.makefile() as requests:
        request = json.loads(requests.readline())
    if (child := os.fork()) == 0:
        connection.close()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        os._exit(interpret(*request))
    for stream in streams:
        os.close(stream)
    with suppress(OSError):
        connection.sendall(b"%d\n" % child)
    if connection in select.select([connection, os.pidfd_open(child)], [], [])[0]:
        os.kill(child, signal.SIGKILL)
    connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def interpret(arguments, folder, environment):
    """Do what `python [-u] (-c CODE | -m MODULE | SCRIPT) ...` does, and return its exit status."""
    os.chdir(folder)
    changed = {name for name, _ in os.environ.items() ^ environment.items()} - {"PYTHONPATH", "PYTHON_EXEC"}
    if any(name.startswith(READ_AT_IMPORT) for name in changed):
        os.execve(sys.executable, [sys.executable, *arguments], environment)
    os.environ.clear()
    os.environ.update(environment)
    sys.stdout, sys.stderr = (os.fdopen(number, "w", buffering=1, closefd=False) for number in (1, 2))
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()
    first, *sys.argv = arguments[1:] if arguments[0] == "-u" else arguments
    home = folder if first in ("-c", "-m") else os.path.dirname(os.path.abspath(first))
    sys.path[:0] = [home, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    status = 0
    try:
        if first == "-c":
            exec(sys.argv[0], {"__name__": "__main__"})
        elif first == "-m":
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv.insert(0, first)
            runpy.run_path(first, run_name="__main__")
    except SystemExit as ending:
        if not isinstance(status := ending.code or 0, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    # The usual ending, without the second that it takes to free every module.
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    return status


if __name__ == "__main__":
    {"relay": relay, "serve": serve}[sys.argv[1]](*sys.argv[2:])
