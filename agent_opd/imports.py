"""Find the user's own modules that a file imports, directly or through others, without running it.

The source is read, so an import inside a function counts although it has not happened yet.
"""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

_OURS = {"agent_opd", "lab", "common", "envs"}
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


def own_modules(files: list[Path]) -> list[Path]:
    """Return the files of the modules that `files` import, leaving out installed libraries."""
    files = [file.resolve() for file in files]
    beside = [file.parent for file in files]  # Python looks here for a script's modules
    found: list[Path] = []
    waiting = list(files)
    while waiting:
        file = waiting.pop()
        for level, name in _imports_in(file):
            if level:  # from . import name
                folders = list(file.parents[level - 1 : level])
            else:
                folders = _folders_for(name.partition(".")[0], beside)
            for module in _files_of(name, folders):
                if module not in found and module not in files:
                    found.append(module)
                    waiting.append(module)
    return found


def _imports_in(file: Path) -> Iterator[tuple[int, str]]:
    """Yield each import's number of leading dots, and its dotted name."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # Python will say so, if the file is ever imported
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                for alias in node.names:
                    yield 0, alias.name
            case ast.ImportFrom():
                for alias in node.names:  # each may be a module of the package
                    yield node.level, f"{node.module or ''}.{alias.name}".lstrip(".")
            case ast.Call(args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(node.func).endswith(("import_module", "__import__")):
                    yield 0, name


def _folders_for(package: str, beside: list[Path]) -> list[Path]:
    """Return the folders in which a top-level name may be the user's own."""
    if not package or package in _OURS:
        return []
    folders = list(beside)
    if package not in sys.stdlib_module_names:
        folders += _folders_on_python_path(package)
    return [folder for folder in folders if not _LIBRARY_FOLDERS & set(folder.parts)]


def _folders_on_python_path(package: str) -> list[Path]:
    """This covers PYTHONPATH, a script's additions to sys.path, and `pip install -e`."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return []
    if spec and spec.submodule_search_locations:
        return [Path(folder).parent for folder in spec.submodule_search_locations]
    if spec and spec.has_location:
        return [Path(str(spec.origin)).parent]
    return []


def _files_of(name: str, folders: list[Path]) -> Iterator[Path]:
    """For a.b, yield a/__init__.py and a/b.py. The first folder that has a name wins."""
    for part in name.split("."):
        candidates = []
        for folder in folders:
            candidates += [folder / part / "__init__.py", folder / f"{part}.py"]
        file = next((candidate for candidate in candidates if candidate.is_file()), None)
        if file is None:  # it may be a package without an __init__.py
            folders = [folder / part for folder in folders]
            continue
        yield file
        if file.name != "__init__.py":
            return
        folders = [file.parent]
