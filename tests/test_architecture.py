"""Imports point one way, and heavy libraries load late."""

import ast
import re
import subprocess
import sys
from collections import defaultdict

import pytest

from tests.helpers import ROOT

LAYERS = [
    ["utils"],
    ["base"],
    ["preprocessing"],
    ["components", "datasets"],
    ["batches"],
    ["core"],
    ["imputers", "denoiser"],
    ["adapters"],
    ["metrics"],
    ["model_selection"],
    ["io"],
    ["_anndata", "plot"],
    ["analysis"],
    ["report"],
    ["cli"],
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}


def iter_imports():
    """Yield the importing package, the imported module's name parts, and the file."""
    for file in (ROOT / "skimpute").rglob("*.py"):
        package = file.relative_to(ROOT / "skimpute").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, file
                is_root = node.module == "skimpute"
                names = [f"skimpute.{a.name}" for a in node.names if a.name in LEVELS]
                modules = names if is_root else [node.module]
            for module in modules:
                if module.startswith("skimpute.") and package in LEVELS:
                    yield package, module.split(".")[1:], file


def test_imports_point_one_way():
    for package, (target, *_), file in iter_imports():
        assert target == package or LEVELS[target] < LEVELS[package], file


def test_packages_are_imported_through_their_init():
    imports = [(parts, file) for package, parts, file in iter_imports() if parts[0] != package]
    assert len(imports) > 100
    for parts, file in imports:
        assert len(parts) == 1 or parts == ["components", "candidates"], file


def test_no_package_uses_a_private_attribute_of_another():
    defined, used = defaultdict(set), []
    for file in (ROOT / "skimpute").rglob("*.py"):
        package = file.relative_to(ROOT / "skimpute").parts[0]
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.FunctionDef):
                defined[node.name].add(package)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined[node.id].add(package)
            elif isinstance(node, ast.Attribute):
                if isinstance(node.ctx, ast.Store):
                    defined[node.attr].add(package)
                used.append((node.attr, package))
            elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in (
                "getattr",
                "hasattr",
            ):
                used.append((str(getattr(node.args[1], "value", "")), package))
    # A name that no package defines is a library's, such as NamedTuple's _replace.
    private = {
        (name, package) for name, package in used if re.match("_[a-z]", name) and defined[name]
    }
    assert len(private) > 30
    assert not {(name, package) for name, package in private if package not in defined[name]}


def test_every_package_has_a_layer_and_a_test_directory():
    packages = {path.parent.name for path in (ROOT / "skimpute").glob("*/__init__.py")}
    assert packages == set(LEVELS) - {"base"}
    assert all(list((ROOT / "tests" / name).glob("test_*.py")) for name in packages)


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from skimpute import TsImputer, CPARIImputer, StackingDenoiser, metrics", []),
        ("from skimpute.cli import main; main(['impute', '--help'])", ["numpy", "sklearn"]),
    ],
)
@pytest.mark.slow
def test_heavy_libraries_are_not_loaded(code, absent):
    heavy = {"torch", "umap", "scanpy", "matplotlib", "dask", *absent}
    check = f"{code}; import sys; assert not {heavy} & set(sys.modules), {heavy} & set(sys.modules)"
    done = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
