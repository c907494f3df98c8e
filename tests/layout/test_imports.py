"""Each layer of the Python package imports only from itself and from the layers below it."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "flashattn_ext"
ROOT = "__init__"  # the package's own namespace, which holds the public names

# From the bottom up. The parts of one layer do not import each other.
LAYERS = [
    {"_torch_version", "_paths", "bert_padding"},
    {"_core"},
    {"_backends"},
    {"_pytorch"},
    {"_masks"},
    {"_api"},
    {ROOT},
    {"compat", "distributed", "integrations"},
    {"_cli"},
    {"__main__"},
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}
SOURCES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))


def part_of(path):
    return path.parts[0].removesuffix(".py")


def imported_names(path, source):
    """The full name of all that `source` imports from the package, inside functions too."""
    package = ".".join((PACKAGE.name, *path.parts[:-1]))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (name for name in names if name.partition(".")[0] == PACKAGE.name)


def forbidden_imports(path, source):
    own = part_of(path)

    def is_allowed(name):
        part = f"{name}.".split(".")[1]
        part = part if part in LEVELS else ROOT
        return part == own or LEVELS[part] < LEVELS[own]

    return [name for name in imported_names(path, source) if not is_allowed(name)]


def test_every_part_of_the_package_has_a_layer():
    assert {part_of(path) for path in SOURCES} == set(LEVELS)


@pytest.mark.parametrize("path", SOURCES, ids=str)
def test_imports_go_down(path):
    assert forbidden_imports(path, (PACKAGE / path).read_text(encoding="utf-8")) == []


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("_core/problem.py", "from .._backends import tiled"),
        ("_core/problem.py", "def later():\n    from .. import _api"),
        ("_backends/cuda/launch.py", "import flashattn_ext._pytorch.ops"),
        ("_api/dense.py", "import flashattn_ext"),
        ("_api/dense.py", "from .. import explain"),
        ("compat/__init__.py", "from ..distributed import ring_attention"),
    ],
)
def test_an_import_from_above_or_beside_is_found(path, source):
    assert len(forbidden_imports(Path(path), source)) == 1


def test_every_folder_of_sources_is_a_package():
    """A folder without __init__.py is the sign of a file that was left behind or misplaced."""
    assert {path.parent / "__init__.py" for path in SOURCES} <= set(SOURCES)
