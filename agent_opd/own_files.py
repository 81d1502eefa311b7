"""Find and import the files that users write: environments, and copies of the scripts."""

import hashlib
import sys
import traceback
from pathlib import Path
from types import ModuleType

from agent_opd.worlds import InputError, user_path


def shipped_or_own(name: str, folder: str = "recipes") -> Path:
    """FOLDER/NAME also finds what an installed copy ships there."""
    path, shipped = user_path(name), Path(__file__).parent.parent / name
    return shipped if name.startswith(f"{folder}/") and not path.exists() else path


def import_file(path: Path) -> ModuleType:
    """Runs a user's file as a module of its own, which can import the modules beside it."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    module = ModuleType(f"_own_{hashlib.sha256(bytes(path) + source).hexdigest()[:8]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:  # from the source itself: a cached .pyc would land in a run folder, and can be stale
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        raise InputError(f"importing {path} {what_it_raised(error, str(path))}.") from error
    return module


def what_it_raised(error: Exception, file: str) -> str:
    lines = [at.lineno for at in traceback.extract_tb(error.__traceback__) if at.filename == file]
    line = f" in line {lines[-1]}" if lines else ""
    return f"raised {type(error).__name__}{line}: {error}"
