"""Ctrl-C, SIGTERM and SIGHUP as a request to stop, so that finished work can be saved first."""

import signal
import threading
from contextlib import AbstractContextManager

from latentcache.signals import TERMINATING, Interrupted, handling

__all__ = ["Interrupted", "stop_on_signals"]


def stop_on_signals(stop: threading.Event) -> AbstractContextManager[None]:
    """Set `stop` at the first signal. A second Ctrl-C has its usual effect."""
    usual = signal.getsignal(signal.SIGINT)

    def request_stop(number: int, _: object) -> None:
        stop.set()
        if number == signal.SIGINT:  # schedulers, launchers and shells often send the others twice
            signal.signal(number, usual)

    return handling([signal.SIGINT, *TERMINATING], request_stop)
