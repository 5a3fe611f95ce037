import ast
import re
import tomllib
from collections import Counter

from support.cli import CHECKOUT

PACKAGE = CHECKOUT / "fencekernel"
# A part may import only from the layers below its own.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["api"],
    ["skills", "cases", "doctor", "grants", "launcher", "investigate"],
    ["learn", "scaffold"],
    ["run", "tail", "gate"],
    ["analysis", "sandbox", "report", "evidence"],
    ["correlate", "detect"],
    ["policy", "telemetry"],
    ["agents"],
    ["system"],
    ["model"],
    ["text"],
    ["__init__"],
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, path
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            # The package hands out its public names on demand.
            names = [] if path == PACKAGE / "__init__.py" else names
            for other in (name.split(".")[1] for name in names if name.startswith("fencekernel.")):
                assert other == own or DEPTH.get(other, len(LAYERS)) > DEPTH[own], f"{path} imports {other}"


def test_every_part_is_packaged():
    listed = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {
        ".".join(path.parent.relative_to(CHECKOUT).parts) for path in PACKAGE.rglob("__init__.py")
    } <= set(listed)


def test_every_module_and_public_class_says_what_it_is():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__main__.py"}:
        tree = ast.parse(path.read_text())
        classes = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name[0] != "_"]
        assert [
            getattr(node, "name", "") for node in (tree, *classes) if not ast.get_docstring(node)
        ] == [], path


def test_a_class_name_has_one_meaning():
    trees = [ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")]
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []


def test_the_architecture_page_names_files_that_exist():
    page = (CHECKOUT / "docs/architecture.md").read_text()
    paths = [path for path in re.findall(r"`([\w-]+/[\w./-]*)`", page) if "NAME" not in path]
    assert len(paths) > 20
    assert [path for path in paths if not ((PACKAGE / path).exists() or (CHECKOUT / path).exists())] == []
