"""A user's file that has the name of one of ours, such as memory.py. Python can import only one.

Importing this module checks the folder of the running script. An edited copy of ours is no clash.
"""

import ast
import re
import sys
from pathlib import Path

_PROJECT = Path(__file__).resolve().parent.parent
_MODULES = (
    "chat common console env_loading envs estimate experiment footprints helptext loading matchers "
    "memory parallel passes runfolder settings stepping tracking"
)


def _defined(path: Path) -> set[bytes]:
    return set(re.findall(rb"(?m)^(?:def|class) (\w+)", path.read_bytes()))


def clash(folder: Path, names: set[str]) -> str:
    """A message, if `folder` has a module of one of these names that cannot stand in for ours."""
    for name in sorted(names & set(_MODULES.split())):
        ours = _PROJECT / f"{name}.py"
        for theirs in (folder / f"{name}.py", folder / name / "__init__.py"):
            if theirs == ours or not theirs.is_file():
                continue
            needed = _defined(ours)
            if 2 * len(needed & _defined(theirs)) < len(needed):
                return f"{theirs} has the name of agent-opd's own module {name}. Rename yours."
    return ""


def imported_by(source: bytes) -> set[str]:
    nodes = list(ast.walk(ast.parse(source)))
    names = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [x.name for node in nodes if isinstance(node, ast.Import) for x in node.names]
    return {name.partition(".")[0] for name in names}


if sys.path and (found := clash(Path(sys.path[0]).resolve(), set(_MODULES.split()))):
    print(f"error: {found}", file=sys.stderr)
    raise SystemExit(2)
