"""Ctrl-C and SIGTERM as a request to stop, so that finished work can be saved first."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupted(KeyboardInterrupt):
    """The run was asked to stop. What it had encoded is kept."""


@contextmanager
def stop_on_signals(stop: threading.Event) -> Iterator[None]:
    """Set `stop` at the first signal. A second Ctrl-C has its usual effect."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: handler for number in numbers if (handler := signal.getsignal(number)) is not None}

    def request_stop(number: int, _: object) -> None:
        stop.set()
        if number == signal.SIGINT:  # schedulers and launchers often send SIGTERM twice
            signal.signal(number, previous[signal.SIGINT])

    for number in previous:
        signal.signal(number, request_stop)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
