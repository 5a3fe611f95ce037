"""Tells a skill's programs from its libraries and templates, and says how each is started."""

import ast
import os
import re
import sys
import warnings
from contextlib import suppress
from functools import cached_property

from fencekernel.skills.bundle import Bundle, Script
from fencekernel.skills.inspection import interpreter_name

_MAX_PARSED_BYTES = 1 << 20
_NOT_PROGRAMS = re.compile(
    r"(?i)(?:^|/)(?:(?:templates?|assets|examples?|samples?|references?|tests?|fixtures|static)/"
    r"|test_[^/]*$|conftest\.py$|[^/]*[._-](?:test|spec|template|config|min)\.\w+$)"
)
_JS_EXPORTS = re.compile(r"(?m)^\s*(?:module\.exports\b|exports\.\w|export )")
_JS_PROGRAM = re.compile(r"process\.argv|require\.main|import\.meta\.(?:url|main)")
_JS_IN_A_BROWSER = re.compile(r"\b(?:document|window)\.\w")
_DEFINITIONS = (
    ast.Import,
    ast.ImportFrom,
    ast.FunctionDef,
    ast.AsyncFunctionDef,
    ast.ClassDef,
    ast.Assign,
    ast.AnnAssign,
)


class Roles:
    """What is known of a bundle's scripts from their text. None of it is run."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.scripts = {script.path: script for script in bundle.scripts}

    @cached_property
    def _trees(self) -> dict[str, ast.Module]:
        trees = {}
        for path, script in self.scripts.items():
            source = self.bundle.files[path].data
            if interpreter_name(script).startswith("python") and len(source) <= _MAX_PARSED_BYTES:
                with (
                    suppress(SyntaxError, ValueError, RecursionError, MemoryError),
                    warnings.catch_warnings(),
                ):
                    warnings.simplefilter("ignore")
                    trees[path] = ast.parse(source)
        return trees

    def is_program(self, script: Script) -> bool:
        """Return false for a library, a template or a test, whose failure when run alone says nothing."""
        path, text = script.path, self.bundle.text(script.path)
        if _NOT_PROGRAMS.search(path):
            return False
        if tree := self._trees.get(path):
            is_docstring = [
                isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) for node in tree.body
            ]
            acts = [
                node
                for node, skip in zip(tree.body, is_docstring, strict=True)
                if not (skip or isinstance(node, _DEFINITIONS))
            ]
            defines = any(
                isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) for node in tree.body
            )
            is_library = path.endswith("__init__.py") or self._is_imported(path) or (defines and not acts)
            return "__main__" in text or path.endswith("__main__.py") or not is_library
        if interpreter_name(script).startswith("node"):
            is_library = bool(_JS_EXPORTS.search(text) or _JS_IN_A_BROWSER.search(text))
            return bool(text.startswith("#!") or _JS_PROGRAM.search(text) or not is_library)
        sourced = re.compile(rf"(?m)^\s*(?:source|\.) .*{re.escape(os.path.basename(path))}")
        return not any(
            sourced.search(self.bundle.text(other)) for other in self.scripts if other.endswith("sh")
        )

    @cached_property
    def _imported(self) -> dict[str, set[str]]:
        """By script, the dotted names that it imports. A relative one begins with a dot."""
        found: dict[str, set[str]] = {path: set() for path in self._trees}
        for path, tree in self._trees.items():
            for node in ast.walk(tree):
                if isinstance(node, ast.Import):
                    found[path].update(alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    start = "." * node.level + (node.module or "")
                    found[path].update(f"{start}.{alias.name}" for alias in node.names)
        return found

    def _is_imported(self, path: str) -> bool:
        stem = os.path.basename(path).removesuffix(".py")
        others = (names for other, names in self._imported.items() if other != path)
        return stem not in sys.stdlib_module_names and any(
            stem in name.split(".") for names in others for name in names
        )

    def as_module(self, path: str) -> tuple[str, str] | None:
        """Return the folder to import from and the module's name, if the script works only in its package."""
        folders, imported = path.split("/")[:-1], self._imported.get(path, set())
        tops = {name.partition(".")[0] for name in imported}
        start = next((at for at, folder in enumerate(folders) if folder in tops), None)
        if start is None and "" in tops and folders:
            start = len(folders) - 1
            while start and "/".join((*folders[:start], "__init__.py")) in self.bundle.files:
                start -= 1
        if start is None or not path.endswith(".py"):
            return None
        return "/".join(folders[:start]), ".".join(path.removesuffix(".py").split("/")[start:])

    def outside_modules(self) -> set[str]:
        """Return the Python modules that the scripts import and the bundle lacks."""
        own = {name.partition(".")[0] for path in self.bundle.files for name in path.split("/")}
        modules = {name.partition(".")[0] for names in self._imported.values() for name in names}
        return modules - own - sys.stdlib_module_names - {""}
