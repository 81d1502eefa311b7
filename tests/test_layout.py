"""The source has the shape that docs/contributing.md promises."""

import ast
import graphlib
import inspect
import os
import re
import subprocess
import sys
import tomllib

import pytest

import grpo
from tests.helpers import FLAGS, ROOT, SCRIPTS

FOLDERS = ("agent_opd", "lab", "recipes", "benchmarks")
FILES = [x for x in ROOT.glob("*.py") if x.stem != "test_methods"]
FILES += [path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_bytes()
    )
    for path in FILES
}
METHODS = {script.__name__ for script in SCRIPTS}
LAYERS = [  # from the top down; a name in agent_opd/ stands for that module or folder
    {"benchmarks", "lab"},
    {"recipes"},
    METHODS,
    {"experiment", "run"},
    {"common"},
    {"model", "memory"},
    {"command_line"},
    {"settings", "presets", "run_config", "env_loading", "workshop", "footprints", "matchers"},
    {"rollout"},
    {"envs"},
    {"worlds"},
    {"errors", "console", "redaction", "parallel", "rng", "atomic_files", "user_files"},
]


def imports(tree):
    """Wherever they stand: also in a function, or under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES else node.module


GRAPH = {name: set(imports(tree)) & set(MODULES) for name, tree in MODULES.items()}


def test_the_root_is_eight_files():
    names = {path.stem for path in ROOT.glob("*.py")}
    assert names == {*METHODS, "common", "envs", "test_methods"}


def test_imports_point_down_the_table_of_layers_and_never_round():
    graphlib.TopologicalSorter(GRAPH).prepare()
    depth = {name: number for number, names in enumerate(LAYERS) for name in names}

    def layer(module):
        return depth[module.removeprefix("agent_opd.").split(".")[0]]

    for name, imported in GRAPH.items():
        assert all(layer(other) >= layer(name) for other in imported), name
        assert not (name in METHODS and imported & METHODS), name
        assert not (".worlds" in name and "torch" in set(imports(MODULES[name]))), name


@pytest.mark.parametrize("script", SCRIPTS[1:])
def test_every_loop_holds_grpos_lines_in_order(script):
    def lines(function):  # GraphOPD also counts its steps, and skips more in the first
        text = re.sub(
            r"step, (\w+) in enumerate\((.*)\):", r"\1 in \2:", inspect.getsource(function)
        )
        text = text.replace(", idle_at_first)", ")")
        return [line for line in text.splitlines() if "run = " not in line]

    remaining = iter(lines(script.main))
    assert [line for line in lines(grpo.main) if line not in remaining] == []


def private_names(tree):
    """Those that it defines, and those that it uses."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        name = getattr(node, "name", None) or getattr(node, "attr", getattr(node, "id", ""))
        if re.match("_[^_]", name):
            is_use = isinstance(node, ast.alias) or isinstance(getattr(node, "ctx", 0), ast.Load)
            (used if is_use else defined).add(name)
    return defined, used


def test_an_underscore_means_private_to_its_module():
    assert not [path for path in FILES if re.match("_[^_]", path.name)]
    names = {module: private_names(tree) for module, tree in MODULES.items()}
    ours = set().union(*(defined for defined, _ in names.values())) - {"_tokenizer"}
    assert not {
        x: found for x, (defined, used) in names.items() if (found := used & ours - defined)
    }


def test_an_install_has_every_module_under_ten_names():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    packages = {x for x in MODULES if (ROOT / x.replace(".", "/")).is_dir()} - {"benchmarks"}
    assert set(listed["packages"]) == packages | {"agent_opd.models"}
    assert set(listed["py-modules"]) == {*METHODS, "common", "envs"}


def test_a_script_runs_when_copied_beside_a_users_own_modules(tmp_path):
    for name in ("settings", "memory", "experiment", "worlds"):
        (tmp_path / f"{name}.py").write_text("MINE = 1\n")
    (tmp_path / "rule.py").write_text(
        "from settings import MINE\n" + (ROOT / "grpo.py").read_text()
    )
    command = [sys.executable, "rule.py", *FLAGS, "--env", "workshop", "--out", "run"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    assert (tmp_path / "run" / "model").is_dir()
