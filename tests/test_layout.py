"""The import order of the packages, as docs/contributing.md states it."""

import ast
import importlib.util
import re

from tests.helpers import ROOT


def iter_imported_names(file):
    package = ".".join(file.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_packages_import_only_earlier_packages():
    layout = (ROOT / "docs/contributing.md").read_text("utf-8").split("## Layout")[1]
    order = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", layout.split("\n## ")[0], re.MULTILINE)
    source = ROOT / "swin_dense"
    packages = {
        file: file.relative_to(source).parts[0].removesuffix(".py")
        for file in source.rglob("*.py")
        if file != source / "__init__.py"
    }
    assert set(packages.values()) == set(order)
    upward_imports = [
        f"{file.relative_to(ROOT)} imports {name}"
        for file, package in packages.items()
        for name in iter_imported_names(file)
        if name.startswith("swin_dense.")
        and name.split(".")[1] in order[order.index(package) + 1 :]
    ]
    assert upward_imports == []


def test_test_modules_are_not_imported():
    imports = [
        f"{file.relative_to(ROOT)} imports {name}"
        for file in (ROOT / "tests").rglob("*.py")
        for name in iter_imported_names(file)
        if re.search(r"(^|\.)test_\w+", name)
    ]
    assert imports == []
