"""Finds `profiles/` and `rules/`: inside the package once installed, beside it in a checkout."""

from pathlib import Path
from typing import Any, Literal

import yaml

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PACKAGE = Path(__file__).resolve().parent.parent


def folder(name: Literal["profiles", "rules"]) -> Path:
    return _PACKAGE / name if (_PACKAGE / name).is_dir() else _PACKAGE.parent / name


def own_folders() -> list[Path]:
    return [_PACKAGE, folder("profiles"), folder("rules")]


def load(path: Path) -> Any:
    """Read one of our own YAML files. Other people's go through `yamlfile`."""
    return yaml.load(path.read_bytes(), LOADER)


def with_tuples(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in entry.items()}
