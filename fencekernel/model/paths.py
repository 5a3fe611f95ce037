"""Path arithmetic that never asks this host's file system: the path may be another host's."""

from posixpath import normpath

# Under a home: where the hook and the MCP proxy keep their records.
STATE_FOLDER = ".local/state/fencekernel"
# Under a home: the user's default manifest, and the manifests that they have accepted.
CONFIG_FOLDER = ".config/fencekernel"
# The launcher's socket, and the state of runs and grants. docs/architecture.md lists what is in it.
RUNTIME_FOLDER = "/run/fencekernel"
LAUNCHER_SOCKET = f"{RUNTIME_FOLDER}/launcher.sock"
STATE_HINT = "name another --state-dir, or grant this one in the manifest"


def home_containing(path: str | None) -> str | None:
    """Return the folder under /home that `path` is in."""
    names = (path or "").split("/", 3)
    return "/".join(names[:3]) if names[:2] == ["", "home"] and any(names[2:3]) else None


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


def default_state(home: str) -> str:
    return f"{home}/{STATE_FOLDER}"


def private_folder(label: str) -> str:
    """Return the folder in which a run finds the launcher's own files."""
    return f"/tmp/fencekernel-{label}"


def ask_socket(label: str) -> str:
    """Return the socket on which a process inside a run can ask for a grant."""
    return f"{private_folder(label)}/ask"
