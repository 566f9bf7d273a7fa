"""SIGTERM and SIGHUP are to do what Ctrl-C does."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

TERMINATING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Interrupted(KeyboardInterrupt):
    """The run was asked to stop. What it had encoded is kept."""


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Install a handler for a while. Only the main thread can, and the SIGHUP that `nohup` ignores stays ignored."""
    numbers = numbers if threading.current_thread() is threading.main_thread() else ()
    previous = {number: before for number in numbers if (before := signal.getsignal(number)) is not None}
    for number, before in previous.items():
        if not (before == signal.SIG_IGN and signal.Signals(number).name == "SIGHUP"):
            signal.signal(number, handler)
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, before)


def interrupt_on_signals() -> AbstractContextManager[None]:
    """Raise `Interrupted` at the first signal that would otherwise kill the process."""
    raised = threading.Event()

    def interrupt(*_: object) -> None:
        if not raised.is_set():  # a second one must not cut short the leaving
            raised.set()
            raise Interrupted

    return handling([number for number in TERMINATING if signal.getsignal(number) == signal.SIG_DFL], interrupt)


def stop_on_signals(stop: threading.Event) -> AbstractContextManager[None]:
    """Set `stop` at the first signal. A second Ctrl-C has its usual effect."""
    usual = signal.getsignal(signal.SIGINT)

    def request_stop(number: int, _: object) -> None:
        stop.set()
        if number == signal.SIGINT:  # schedulers, launchers and shells often send the others twice
            signal.signal(number, usual)

    return handling([signal.SIGINT, *TERMINATING], request_stop)
