"""The variables and the search path of a launched command. sudo has changed or dropped the user's own."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

from fencekernel.agents.behaviour import of_any_agent
from fencekernel.model.errors import InputError
from fencekernel.model.paths import is_within
from fencekernel.policy.decide import decide
from fencekernel.policy.model import Policy
from fencekernel.policy.path_patterns import SYSTEM_FOLDERS, is_program
from fencekernel.policy.runtimes import all_runtimes, runtime_for
from fencekernel.sandbox.launch import NotExecutableError, NotFoundError, User
from fencekernel.system.yamlfile import read_text

_PASSED = (
    "TERM", "COLORTERM", "TERM_PROGRAM*", "COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR",
    "LANG", "LANGUAGE", "LC_*", "TZ", "CI", "VIRTUAL_ENV", "SSL_CERT_FILE", "SSL_CERT_DIR",
    "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE",
)  # fmt: skip
_OWN_FOLDERS = (".local/bin", "bin")
_TOOLCHAIN_FOLDERS = (".npm-global/bin", ".bun/bin", ".cargo/bin", "go/bin")
# Each tool's cache, which moves to the private folder unless the manifest grants it.
_CACHES = {"PIP_CACHE_DIR": ".cache/pip", "UV_CACHE_DIR": ".cache/uv", "npm_config_cache": ".npm"}
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_ASSIGNMENT = re.compile(
    rf"""(?:export\s+)?({_NAME})\s*=(?:\s*(?!\s|(?<=\s)#))?(?:"([^"]*)"|'([^']*)'|(?!["'])(.*?))(?:\s+#.*)?"""
)
PROXY_VARIABLES = re.compile(r"(?i)(?:https?|all|no)_proxy")


def read_variables(path: str) -> dict[str, str]:
    """Read NAME=VALUE lines. Nothing is expanded, and no error repeats a value."""
    found = {}
    for number, line in enumerate(read_text(path).replace("\r\n", "\n").split("\n"), 1):
        if line.strip()[:1] in ("", "#"):
            continue
        match = None if "\0" in line else _ASSIGNMENT.fullmatch(line.strip())
        if match is None:
            hint = "write one NAME=VALUE a line, and close any quotes"
            raise InputError("is not an assignment", source=path, line=number, hint=hint)
        found[match[1]] = match[2] or match[3] or match[4] or ""
    return found


def chosen_variables(names: Iterable[str], files: Iterable[str], ours: Mapping[str, str]) -> dict[str, str]:
    chosen = {name: value for path in files for name, value in read_variables(path).items()}
    for name, has_value, value in (each.partition("=") for each in names):
        if not re.fullmatch(_NAME, name):
            raise InputError("--env takes a variable's name", hint="write it like --env MY_TOKEN")
        if not has_value and name not in ours:
            hint = f"sudo drops variables: use sudo --preserve-env={name}, or put it in an --env-file"
            raise InputError(f"--env names {name}, which is not set", hint=hint)
        chosen[name] = value if has_value else ours[name]
    return chosen


def _newest_node(home: str) -> list[str]:
    installed = glob.glob(f"{glob.escape(home)}/.nvm/versions/node/v*/bin")
    return sorted(installed, key=lambda path: list(map(int, re.findall(r"\d+", path))))[-1:]


def users_folders(home: str, ours: Mapping[str, str]) -> list[str]:
    """Return the folders where the user keeps programs, as far as they exist."""
    kept = [
        each for each in ours.get("PATH", "").split(":") if each[:1] == "/" and not is_within(each, "/root")
    ]
    in_home = (*_OWN_FOLDERS, *of_any_agent("program_folders"), *_TOOLCHAIN_FOLDERS)
    folders = [*kept, *(f"{home}/{name}" for name in in_home), *_newest_node(home)]
    return [each for each in dict.fromkeys(folders) if each not in SYSTEM_FOLDERS and os.path.isdir(each)]


def search_path(home: str, workspace: str, ours: Mapping[str, str]) -> list[str]:
    roots = (ours.get("VIRTUAL_ENV", ""), f"{workspace}/.venv", f"{workspace}/venv")
    venvs = [f"{root}/bin" for root in roots if root[:1] == "/" and os.path.isfile(f"{root}/pyvenv.cfg")]
    return list(dict.fromkeys([*venvs[:1], *users_folders(home, ours), *SYSTEM_FOLDERS]))


def find_program(name: str, folders: list[str], start: str) -> str:
    if "/" in name:
        path = os.path.abspath(os.path.join(start, name))
        if is_program(path):
            return path
        if os.path.exists(path):
            raise NotExecutableError(
                "is not a program", source=name, hint="chmod +x it, or name its interpreter"
            )
        raise NotFoundError("there is no such program", source=name, hint="check the path")
    if found := next(filter(is_program, (f"{folder}/{name}" for folder in folders)), None):
        return found
    raise NotFoundError(
        "command not found", source=name, hint=f"give its path; it is not in {':'.join(folders)}"
    )


def find_command(name: str, folders: list[str], workspace: str, warn: Callable[[str], None]) -> str:
    """An earlier run may have planted a program in the workspace's venv, under a trusted name."""
    found = find_program(name, folders, workspace)
    others = (f"{each}/{name}" for each in folders if not is_within(each, workspace))
    if "/" in name or re.match("python|pip", name) or not is_within(found, workspace):
        return found
    if usual := next(filter(is_program, others), None):
        if (runtime := runtime_for(usual)) and runtime.agent:
            return usual
        warn(f"{name} is the workspace's {found}, and not {usual}")
    return found


def upstream_variables(chosen: Mapping[str, str], ours: Mapping[str, str]) -> dict[str, str]:
    """Return the proxy settings by their lower-case names. A chosen one wins in either case."""
    pairs = (each for variables in (ours, chosen) for each in sorted(variables.items()))
    return {name.lower(): value for name, value in pairs if PROXY_VARIABLES.fullmatch(name)}


def command_variables(
    policy: Policy, user: User, path: list[str], temporary: str, ours: Mapping[str, str]
) -> dict[str, str]:
    allowed = [*_PASSED, *(each for name in policy.runtimes for each in all_runtimes()[name].variables)]
    variables = {
        name: value for name, value in ours.items() if any(fnmatchcase(name, each) for each in allowed)
    }
    home = policy.home or user.home
    for name, cache in _CACHES.items():
        if not decide(policy, "write", f"{home}/{cache}/").allowed:
            variables[name] = f"{temporary}/{os.path.basename(cache).lstrip('.')}-cache"
    return variables | {
        "HOME": home,
        "USER": user.name,
        "LOGNAME": user.name,
        "SHELL": user.shell or "/bin/sh",
        "PATH": ":".join(path),
        "TMPDIR": temporary,
    }


def missing_keys(policy: Policy, variables: Mapping[str, str]) -> Iterator[str]:
    for runtime in (all_runtimes()[name] for name in policy.runtimes):
        if runtime.needs_one_of and not any(
            os.path.exists(f"{policy.home}{each[1:]}") if each[0] == "~" else variables.get(each)
            for each in runtime.needs_one_of
        ):
            key = runtime.needs_one_of[0]
            yield (
                f"{runtime.name} is not signed in, and {key} is not set. Pass it with "
                f"sudo --preserve-env={key}, or in an --env-file"
            )
