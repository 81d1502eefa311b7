"""The limit on what an interpreter keeps in its folder. The system only limits single files."""

import errno
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from agent_opd.worlds.python.worker import MAX_FILE_BYTES

MAX_MEGABYTES = 64
MAX_FILES = 1000  # subfolders count too
_BUSY_SECONDS = 0.01  # between two checks, while the model's code runs
_IDLE_SECONDS = 0.5  # between two checks otherwise, since a batch has many interpreters


class DiskWatch:
    """Checks the folder of process `pid` from a thread, and calls `kill` if it holds too much."""

    def __init__(self, folder: str, pid: int, kill: Callable[[], None]) -> None:
        self.exceeded = False
        self._folder = os.path.realpath(folder)  # as /proc spells it
        self._pid = pid
        self._kill = kill
        self._busy = threading.Event()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def before_cell(self) -> None:
        self._busy.set()

    def after_cell(self) -> None:
        self._check()  # so that a cell's result does not depend on when the thread last checked
        with suppress(psutil.Error):
            if psutil.Process(self._pid).num_threads() == 1:  # another thread may go on writing
                self._busy.clear()

    def stop(self) -> None:
        self._stopped.set()
        self._busy.set()  # wakes the thread
        self._thread.join()

    def _watch(self) -> None:
        while not self._stopped.wait(_BUSY_SECONDS) and not self.exceeded:
            self._check()
            self._busy.wait(_IDLE_SECONDS)

    def _check(self) -> None:
        if self._holds_too_much():
            self.exceeded = True
            self._kill()

    def _holds_too_much(self) -> bool:
        total = sum(_deleted_sizes(self._folder, self._pid))
        try:
            for count, size in enumerate(_sizes(self._folder), 1):
                total += size
                if count > MAX_FILES:
                    return True
        except OSError as error:  # a subfolder that is unreadable or too deep may hold anything
            return error.errno in (errno.EACCES, errno.ENAMETOOLONG)
        return total > MAX_MEGABYTES << 20


def _sizes(folder: str) -> Iterator[int]:
    """Yield the size of every file and subfolder. Those that vanish meanwhile are skipped."""
    waiting = [folder]
    while waiting:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    yield entry.stat(follow_symlinks=False).st_size
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)


def _deleted_sizes(folder: str, pid: int) -> list[int]:
    """A deleted file keeps its space while it is open or mapped. Only Linux lists such files."""
    sizes = {}  # by inode
    with suppress(OSError):
        for line in os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).split("\n"):
            if line.endswith("(deleted)") and folder in line:
                inode = int(line.split()[4])
                sizes[inode] = MAX_FILE_BYTES  # a mapping does not tell its file's size
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                status = descriptor.stat()
                if status.st_nlink == 0 and os.readlink(descriptor).startswith(folder):
                    sizes[status.st_ino] = status.st_size
    return list(sizes.values())
