"""One episode's Python interpreter: a child process with limits. It is not a sandbox.

The limits stop accidents. The code still runs as the user, with their files and their network,
unless a sandbox command is put in front. docs/python.md has one.
"""

import contextlib
import json
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from agent_opd.worlds import InputError
from agent_opd.worlds.python import worker

_SECONDS_TO_START = 30
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Limits:
    seconds: float = 5.0  # per cell
    megabytes: int = 1024
    turns: int = 6  # per episode
    sandbox: str = ""  # a command that is given the interpreter's own as further arguments

    def command(self) -> list[str]:
        try:
            front = shlex.split(self.sandbox, posix=sys.platform != "win32")
        except ValueError as error:
            raise InputError(f"--sandbox cannot be read as a command: {error}.") from error
        if front and not (program := shutil.which(front[0])):
            raise InputError(f"--sandbox: there is no program {front[0]}. Install it.")
        front = [os.path.abspath(program), *front[1:]] if front and program else []
        source = Path(worker.__file__).read_text(encoding="utf-8")
        cpu_seconds = math.ceil(self.seconds * self.turns) + 5  # ends a loop that outlives us
        limits = [str(cpu_seconds), str(self.megabytes << 20)]
        return [*front, sys.executable, "-s", "-P", "-B", "-c", source, *limits]


@contextlib.contextmanager
def _deaf_children() -> Iterator[None]:
    """A scheduler sends SIGTERM to every process of a job. A child that died of it would cost the
    agent an episode, so it is born with the signal blocked, and ends when we close it."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Interpreter:
    """The process starts with the first cell, and its variables last until `close`."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, code: str, seconds: float = 0) -> str:
        if self._process is None:
            self._start()
        output, timed_out = self._exchange(code, seconds or self._limits.seconds)
        if output is not None:
            return output
        self.close()
        cause = "ran too long" if timed_out else "ended the interpreter"
        return f"Traceback: the cell {cause}. All variables are lost."

    def close(self) -> None:
        if self._process is None:
            return
        self._kill()
        with contextlib.suppress(OSError), self._process:  # closes the pipes, and waits
            pass
        self._process = None
        self._folder.cleanup()

    def _start(self) -> None:
        command = self._limits.command()
        self._folder = tempfile.TemporaryDirectory(prefix="opd-", ignore_cleanup_errors=True)
        needed = {name: os.environ[name] for name in ["SYSTEMROOT"] if name in os.environ}
        with tempfile.TemporaryFile() as errors, _deaf_children():
            try:
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    cwd=self._folder.name,
                    env=_ENVIRONMENT | needed,
                    start_new_session=True,
                )
            except OSError as error:
                self._folder.cleanup()
                cure = "Check --sandbox, or lower --rollout-batch."
                raise InputError(f"cannot start an interpreter: {error}. {cure}") from error
            if self._exchange(None, _SECONDS_TO_START)[0] != "ready":  # never the agent's fault
                self.close()
                errors.seek(0)
                said = " ".join(errors.read(500).decode(errors="replace").split()) or "no message"
                cure = "Check --sandbox and --tool-megabytes."
                raise InputError(f"the interpreter did not start ({said}). {cure}")

    def _exchange(self, code: str | None, seconds: float) -> tuple[str | None, bool]:
        """The child's next line, if it sends a proper one in time, and whether time ran out."""
        assert self._process and self._process.stdin and self._process.stdout
        timed_out = threading.Event()

        def stop() -> None:
            timed_out.set()
            self._kill()

        timer = threading.Timer(seconds, stop)
        timer.start()
        try:
            if code is not None:
                self._process.stdin.write(json.dumps(code).encode() + b"\n")
                self._process.stdin.flush()
            output = json.loads(self._process.stdout.readline(20 * worker.MAX_OUTPUT))
            output = output.encode(errors="replace").decode()
        except (OSError, ValueError, AttributeError):
            output = None
        finally:
            timer.cancel()
            timer.join()
        return None if timed_out.is_set() else output, timed_out.is_set()

    def _kill(self) -> None:
        assert self._process
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                self._process.kill()
            else:  # its whole session, in case it did start a process
                os.killpg(self._process.pid, signal.SIGKILL)
