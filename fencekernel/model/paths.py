"""Path arithmetic that never asks this host's file system: the path may be another host's."""

from posixpath import normpath

# Under a home: where the hook and the MCP proxy keep their records.
STATE_FOLDER = ".local/state/fencekernel"


def normalise(path: str) -> str:
    path = normpath(path)
    return path[1:] if path.startswith("//") else path


def absolute(path: str, cwd: str | None, home: str | None = None) -> str | None:
    """Return `path` as a shell in `cwd` would mean it, or None if that takes a directory we lack."""
    if path == "~" or path.startswith("~/"):
        return normalise(home + path[1:]) if home else None
    if path.startswith("/"):
        return normalise(path)
    return normalise(f"{cwd}/{path}") if cwd and cwd.startswith("/") else None


def is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")
