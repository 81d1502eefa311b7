"""Requests to stop, held back until the run can be saved."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


@contextmanager
def stop_requests() -> Iterator[set[int]]:
    """The first Ctrl-C, SIGTERM or SIGHUP is only noted in this set. A second has its usual effect,
    unless it is SIGHUP: a terminal that closes may send several."""
    received: set[int] = set()
    numbers = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # by nohup
        numbers.append(signal.SIGHUP)
    on_main_thread = threading.current_thread() is threading.main_thread()
    usual = {number: signal.getsignal(number) for number in numbers if on_main_thread}

    def request(number: int, _: Any) -> None:
        received.add(number)
        for urgent in (signal.SIGINT, signal.SIGTERM):
            signal.signal(urgent, usual[urgent])
        with suppress(OSError):  # not print(), which the signal may have interrupted
            os.write(2, b"\nStopping as soon as the run is saved. Ctrl-C again stops at once.\n")

    for number in usual:
        signal.signal(number, request)
    try:
        yield received
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
