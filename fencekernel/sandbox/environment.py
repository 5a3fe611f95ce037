"""Builds a launched command's variables and search path, since sudo changes or drops the user's own."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from fencekernel.agents.behaviour import of_any_agent
from fencekernel.model.errors import Warn
from fencekernel.model.paths import is_within
from fencekernel.policy.decide import decide
from fencekernel.policy.model import Policy
from fencekernel.policy.path_patterns import SYSTEM_FOLDERS, expand_braces, is_program, real_path
from fencekernel.policy.providers import provider_of
from fencekernel.policy.runtimes import Runtime, runtime_for, runtimes_of
from fencekernel.policy.workspace_cache import tool_variables
from fencekernel.sandbox.launch import NotExecutableError, NotFoundError, User
from fencekernel.text.masking import is_secret_variable

_INHERITED = (
    "TERM", "COLORTERM", "TERM_PROGRAM*", "COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR",
    "LANG", "LANGUAGE", "LC_*", "TZ", "CI", "VIRTUAL_ENV", "SSL_CERT_FILE", "SSL_CERT_DIR",
    "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE",
)  # fmt: skip
_OWN_FOLDERS = (".local/bin", "bin")
_TOOLCHAIN_FOLDERS = (".npm-global/bin", ".bun/bin", ".cargo/bin", "go/bin")
# Each tool's cache, which moves to the temporary folder unless it is granted or a runtime moves it.
_CACHES = {"PIP_CACHE_DIR": ".cache/pip", "UV_CACHE_DIR": ".cache/uv", "npm_config_cache": ".npm"}
PROXY_VARIABLES = re.compile(r"(?i)(?:https?|all|no)_proxy")
_HOST_ONLY = re.compile(
    r"DBUS_\w+|(?:WAYLAND_)?DISPLAY|XAUTHORITY|XDG_RUNTIME_DIR|SSH_(?:AUTH_SOCK|AGENT_PID|TTY)|GPG_(?:AGENT_INFO|TTY)"
    r"|TMUX\w*|STY|SUDO_\w+|\w*ASKPASS\w*|TE?MP|_"
)
_Variables = Mapping[str, str]


def users_folders(home: str, environ: _Variables) -> list[str]:
    """Return the existing folders in which the user keeps programs."""
    on_path = environ.get("PATH", "").split(":")
    kept = [path for path in on_path if path[:1] == "/" and not is_within(path, "/root")]
    in_home = (*_OWN_FOLDERS, *of_any_agent("program_folders"), *_TOOLCHAIN_FOLDERS)
    nodes = glob.glob(f"{glob.escape(home)}/.nvm/versions/node/v*/bin")
    newest_node = sorted(nodes, key=lambda path: list(map(int, re.findall(r"\d+", path))))[-1:]
    folders = [*kept, *(f"{home}/{name}" for name in in_home), *newest_node]
    return [path for path in dict.fromkeys(folders) if path not in SYSTEM_FOLDERS and os.path.isdir(path)]


def _runtime_folders(runtimes: Sequence[Runtime], anchor: str) -> list[str]:
    """Return the runtimes' PATH folders that start with `anchor`, without it."""
    patterns = (one for runtime in runtimes for many in runtime.path for one in expand_braces(many))
    return [pattern.removeprefix(anchor) for pattern in patterns if pattern.startswith(anchor)]


def search_path(
    home: str,
    workspace: str,
    environ: _Variables,
    runtimes: Sequence[Runtime] = (),
    *,
    keeps_order: bool = False,
) -> list[str]:
    """With `keeps_order`, the PATH in `environ` is the user's own, and comes first as it is."""
    own = [folder for folder in environ.get("PATH", "").split(":") if folder[:1] == "/" and keeps_order]
    roots = (environ.get("VIRTUAL_ENV", ""), f"{workspace}/.venv", f"{workspace}/venv")
    venvs = [f"{root}/bin" for root in roots if root[:1] == "/" and os.path.isfile(f"{root}/pyvenv.cfg")]
    patterns = [f"{glob.escape(home)}/{rest}" for rest in _runtime_folders(runtimes, "~/")]
    patterns += [f"/{rest}" for rest in _runtime_folders(runtimes, "/")]
    toolchains = [folder for pattern in patterns for folder in sorted(glob.glob(pattern))]
    return list(
        dict.fromkeys([*own, *venvs[:1], *users_folders(home, environ), *toolchains, *SYSTEM_FOLDERS])
    )


def find_program(name: str, folders: list[str], start: str) -> str:
    if "/" in name:
        path = os.path.abspath(os.path.join(start, name))
        if is_program(path):
            return path
        if os.path.exists(path):
            hint = "chmod +x it, or name its interpreter"
            raise NotExecutableError("is not a program", source=name, hint=hint)
        raise NotFoundError("there is no such program", source=name, hint="check the path")
    if found := next(filter(is_program, (f"{folder}/{name}" for folder in folders)), None):
        return found
    hint = f"give its path; it is not in {':'.join(folders)}"
    raise NotFoundError("command not found", source=name, hint=hint)


def find_command(name: str, folders: list[str], workspace: str, warn: Warn) -> str:
    """Return the program to run. An earlier run may have planted a trusted name in the workspace's venv."""
    found = find_program(name, folders, workspace)
    others = (f"{folder}/{name}" for folder in folders if not is_within(folder, workspace))
    if "/" in name or re.match("python|pip", name) or not is_within(found, workspace):
        return found
    if usual := next(filter(is_program, others), None):
        if (runtime := runtime_for(usual)) and runtime.agent:
            return usual
        warn(f"{name} is the workspace's {found}, and not {usual}")
    return found


def upstream_variables(chosen: _Variables, environ: _Variables) -> dict[str, str]:
    """Return the proxy settings by their lower-case names. A chosen one wins, whatever its case."""
    pairs = sorted(environ.items()) + sorted(chosen.items())
    return {name.lower(): value for name, value in pairs if PROXY_VARIABLES.fullmatch(name)}


def callers_variables(environ: _Variables) -> dict[str, str]:
    """Return the user's own variables, but for secrets and those that name what a run cannot reach."""
    return {
        name: value
        for name, value in environ.items()
        if not (
            _HOST_ONLY.fullmatch(name) or PROXY_VARIABLES.fullmatch(name) or is_secret_variable(name, value)
        )
    }


def command_variables(
    policy: Policy, user: User, path: list[str], temporary: str, environ: _Variables
) -> dict[str, str]:
    runtimes, allowed = runtimes_of(policy), list(_INHERITED)
    for runtime in runtimes:
        provider = provider_of(runtime, environ)
        allowed += [*runtime.variables, *(provider.variables if provider else ())]
    agent_socket = environ.get("SSH_AUTH_SOCK", "")
    if agent_socket[:1] == "/" and decide(policy, "connect", real_path(agent_socket)).allowed:
        allowed.append("SSH_AUTH_SOCK")
    starts = tuple(key.removesuffix("*") for key in allowed if key.endswith("*"))
    variables = {name: environ[name] for name in environ if name in allowed or name.startswith(starts)}
    home = policy.home or user.home
    own = tool_variables(policy, temporary)
    for name, cache in _CACHES.items():
        if "XDG_CACHE_HOME" not in own and not decide(policy, "write", f"{home}/{cache}/").allowed:
            variables[name] = f"{temporary}/{os.path.basename(cache).lstrip('.')}-cache"
    # What the work installs comes last, so that it cannot stand in for a system's program.
    installed = [f"{policy.cache}/{rest}" for rest in _runtime_folders(runtimes, "${cache}/")]
    return (
        variables
        | own
        | {
            "HOME": home,
            "USER": user.name,
            "LOGNAME": user.name,
            "SHELL": user.shell or "/bin/sh",
            "PATH": ":".join(path + installed),
        }
    )


def in_home(policy: Policy, path: str) -> str:
    moved = (
        start + path.removeprefix(usual) for usual, start in policy.moved.items() if path.startswith(usual)
    )
    return next(moved, f"{policy.home}/{path}")


def missing_keys(policy: Policy, variables: _Variables, *, is_sudo: bool = True) -> Iterator[str]:
    for runtime in runtimes_of(policy):
        if runtime.needs_one_of and not any(
            os.path.exists(in_home(policy, need[2:])) if need[0] == "~" else variables.get(need)
            for need in runtime.needs_one_of
        ):
            key = runtime.needs_one_of[0]
            fix = f"Pass it with sudo --preserve-env={key}" if is_sudo else "Export it"
            fix += ", or put it in an --env-file"
            yield f"{runtime.name} is not signed in, and {key} is not set. {fix}"
