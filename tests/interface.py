"""The public names in a checkout, with their arguments: python tests/interface.py FOLDER."""

import ast
import sys
from pathlib import Path


def names_in(root):
    """Lines of "module name argument...". A class's arguments are its fields."""
    files = [*root.glob("*.py"), *root.glob("lab/*.py"), *root.glob("worlds/**/*.py")]
    for path in sorted([*files, *root.glob("benchmarks/*.py")]):
        module = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        if "._" not in module and not module.startswith(("test_", "conftest")):
            body = ast.parse(path.read_bytes()).body
            for words in [*_defined(body), *_from_private_modules(body, root)]:
                yield " ".join([module, *words])


def _from_private_modules(body, root):
    """A name that has moved into one stays public where it is imported."""
    for node in body:
        if isinstance(node, ast.ImportFrom) and "._" in f".{node.module}":
            path = root / f"{node.module.replace('.', '/')}.py"
            source = ast.parse(path.read_bytes() if path.exists() else "")  # or a library's
            imported = {alias.name for alias in node.names}
            yield from (words for words in _defined(source.body) if words[0] in imported)


def _defined(body, prefix=""):
    for node in body:
        if isinstance(node, ast.FunctionDef) and (node.name == "__init__" or node.name[0] != "_"):
            yield [prefix + node.name, *(x.arg for x in node.args.args if x.arg != "cls")]
        elif isinstance(node, ast.ClassDef) and node.name[0] != "_":
            fields = [x for x in node.body if isinstance(x, ast.AnnAssign)]
            own = [x.target.id for x in fields if "ClassVar" not in ast.unparse(x.annotation)]
            yield [node.name, *own]
            yield from _defined([x for x in node.body if x not in fields], f"{node.name}.")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            names = [x.id for x in ast.walk(target) if isinstance(x, ast.Name)]
            yield from ([prefix + name] for name in names if name[0] != "_")


if __name__ == "__main__":
    print(*names_in(Path(sys.argv[1])), sep="\n")
