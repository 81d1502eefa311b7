"""The interpreter's child process: runs cells from standard input, one JSON line each.

It is passed as source text, so it imports nothing of ours and needs no file in the sandbox.
"""

import ast
import contextlib
import io
import json
import os
import random
import sys

MAX_OUTPUT = 2000  # characters shown per cell
MAX_FILE_BYTES = 16 << 20
_MAX_OPEN_FILES = 128
_NEW_PROCESS = {"os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.spawn", "os.startfile"}
_NEW_PROCESS |= {"os.system", "subprocess.Popen", "_posixsubprocess.fork_exec"}


class _Output(io.StringIO):
    def write(self, text: str) -> int:
        super().write(text[: max(MAX_OUTPUT + 1 - self.tell(), 0)])
        return len(text)

    def close(self) -> None:
        """A cell's `with sys.stdout` must not lose what it printed."""


def run_cell(code: str, names: dict) -> str:
    """What the cell prints, with the value of a closing expression, as in a notebook."""
    output, failure = _Output(), ""
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            cell = ast.parse(code, "<cell>")
            last = cell.body.pop() if cell.body and isinstance(cell.body[-1], ast.Expr) else None
            exec(compile(cell, "<cell>", "exec"), names)
            if isinstance(last, ast.Expr):
                value = eval(compile(ast.Expression(last.value), "<cell>", "eval"), names)
                if value is not None:
                    print(repr(value))
    except BaseException as error:  # exit() too: the episode goes on
        failure = f"Traceback: {type(error).__name__}: {error}"[: MAX_OUTPUT // 4]
    text = output.getvalue()
    text = f"{text[:MAX_OUTPUT]} [output cut]" if len(text) > MAX_OUTPUT else text
    return f"{text.rstrip()}\n{failure}".strip("\n")


def _refuse_processes(event: str, _arguments: tuple) -> None:
    if event in _NEW_PROCESS:
        raise PermissionError("this interpreter may not start processes")


def _limit(cpu_seconds: int, memory: int) -> None:
    sys.addaudithook(_refuse_processes)  # the limit below binds neither root nor Windows
    if sys.platform == "win32":
        return
    import resource

    limits = {
        "CPU": cpu_seconds,
        "AS": memory,
        "FSIZE": MAX_FILE_BYTES,
        "NOFILE": _MAX_OPEN_FILES,
        "NPROC": 0,
        "CORE": 0,
    }
    for name, most in limits.items():
        with contextlib.suppress(ValueError, OSError):  # lower already or, on macOS, unsupported
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (most, most))


def _serve() -> None:
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    for descriptor in (0, 1, 2):  # so that input() and stray writes cannot reach the pipes
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    _limit(*map(int, sys.argv[1:]))
    random.seed(0)
    names, encode, decode = {"__name__": "__main__"}, json.dumps, json.loads
    print(encode("ready"), file=replies, flush=True)
    for request in requests:
        print(encode(run_cell(decode(request), names)), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
