"""Puts the hook into an agent's settings, and takes it out. All else in them stays."""

import json
import os
import re
import shlex
import stat
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from fencekernel.agents.behaviour import known_agents
from fencekernel.agents.hook_dialects import DIALECTS, HookDialect
from fencekernel.gate.hook import TIMEOUT_SECONDS, HookSettings
from fencekernel.model.errors import InputError
from fencekernel.model.paths import default_state
from fencekernel.policy.options import ManifestOptions
from fencekernel.system.files import as_user, replace_file, writing
from fencekernel.system.users import find_user, local_home, sudo_caller
from fencekernel.system.yamlfile import read_text

_OURS = re.compile(r"(?:^|[/ ])fencekernel'? hook ")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return members


def _load(path: str) -> tuple[str, dict[str, Any]]:
    text = read_text(path) if os.path.lexists(path) else ""
    hint = "fix it, or take its comments out: rewriting it would lose them. Nothing was changed"
    try:
        settings = json.loads((text.strip() and text) or "{}", object_pairs_hook=_unique)
        json.dumps(settings, allow_nan=False)
    except (ValueError, RecursionError) as error:
        why, line = getattr(error, "msg", str(error)), getattr(error, "lineno", None)
        raise InputError(f"is not plain JSON: {why.lower()}", source=path, line=line, hint=hint) from None
    hooks = settings.get("hooks", {}) if isinstance(settings, dict) else None
    if not isinstance(hooks, dict):
        raise InputError('must be an object, and so must its "hooks"', source=path, line=1, hint="fix it")
    return text, settings


def _is_ours(handler: Any) -> bool:
    if not isinstance(handler, dict):
        return False
    words = [handler.get("command"), *(given if isinstance(given := handler.get("args"), list) else ()), ""]
    return _OURS.search(" ".join(map(str, words))) is not None


def _remove(hooks: dict[str, Any]) -> None:
    for event, groups in list(hooks.items()):
        for group in list(groups) if isinstance(groups, list) else ():
            handlers = group.get("hooks") if isinstance(group, dict) else None
            if isinstance(handlers, list) and any(map(_is_ours, handlers)):
                handlers[:] = [each for each in handlers if not _is_ours(each)]
                if not handlers:
                    groups.remove(group)
                if not groups:
                    del hooks[event]


def _edit(path: str, dialect: HookDialect, command: str | None) -> bool:
    """With no `command`, remove ours. Return whether the file changed."""
    text, settings = _load(path)
    before, had_any = json.dumps(settings, sort_keys=True), bool(settings.get("hooks"))
    _remove(settings.get("hooks", {}))
    timeout = (TIMEOUT_SECONDS + 15) * dialect.timeout_units_per_second
    for event in dialect.events if command else ():
        groups = settings.setdefault("hooks", {}).setdefault(event, [])
        if not isinstance(groups, list):
            raise InputError(f"hooks.{event} must be a list", source=path, hint="fix it")
        groups.append({"hooks": [{"type": "command", "command": command, "timeout": timeout}]})
    if had_any and not settings["hooks"]:
        del settings["hooks"]
    if json.dumps(settings, sort_keys=True) == before:
        return False
    indent = re.search(r"(?m)^[ \t]+(?=\")", text)
    after = json.dumps(settings, indent=indent[0] if indent else 2, ensure_ascii=False) + "\n"
    after = after.encode(errors="backslashreplace").decode()
    with writing(path):
        # A dotfile manager's link stays a link.
        real = os.path.realpath(path)
        mode = stat.S_IMODE(os.stat(real).st_mode) if os.path.exists(real) else 0o600
        os.makedirs(os.path.dirname(real), 0o700, exist_ok=True)
        replace_file(real, after.replace("\n", "\r\n") if "\r\n" in text else after, mode)
        os.chmod(real, mode)
    return True


class HookPlaces(NamedTuple):
    """Whose settings to edit. With no `agents`, those of each agent that has a folder."""

    agents: tuple[str, ...]
    project: bool
    settings: str | None


def settings_files(places: HookPlaces, options: ManifestOptions) -> dict[str, str]:
    """Return the settings file of each agent that is meant."""
    home, files = local_home(options.home, options.user), {}
    for name, dialect in DIALECTS.items():
        agent = known_agents()[name]
        moved = None if options.names_home else os.environ.get(agent.folder_variable)
        folder = moved or f"{home}/{agent.folder}"
        if name in places.agents or (not places.agents and os.path.isdir(folder)):
            if places.project:
                folder = os.path.abspath(f"{options.workspace or '.'}/{agent.folder}")
            files[name] = places.settings or f"{folder}/{dialect.settings_file}"
    if not files or (places.settings and len(files) > 1):
        raise InputError(
            "it is not clear which agent is meant", hint=f"pass --agent with one of: {', '.join(DIALECTS)}"
        )
    return files


def hook_command(agent: str, hook: HookSettings) -> str:
    """Return the shell command that the agent is to run."""
    script = os.path.abspath(sys.argv[0])
    beside = os.path.join(os.path.dirname(sys.executable), "fencekernel")
    found = [path for path in (script, beside) if path.endswith("/fencekernel") and os.path.isfile(path)]
    # -P keeps a package of our name in the agent's folder from being run in our place.
    words = [*(found[:1] or [sys.executable, "-P", "-m", "fencekernel"]), "hook", "--agent", agent]
    options = hook.options
    paths = {"--manifest": hook.manifest, "--state-dir": hook.state_dir, "--workspace": options.workspace}
    for flag, path in (paths | {"--home": options.home, "--binary": options.binary}).items():
        if path:
            words += [flag, path if flag == "--binary" and "/" not in path else os.path.abspath(path)]
    words += [flag for flag, is_set in (("--observe", hook.observe), ("--trust", options.trust)) if is_set]
    # A hook that cannot start ends with 126 or 127, which would let the call go on.
    return f"{shlex.join(words)} || exit 2"


def _as_the_user(user: str | None) -> AbstractContextManager[None]:
    name = (user or sudo_caller()) if os.geteuid() == 0 else None
    return as_user(find_user(name).pw_uid) if name else nullcontext()


def install_hook(agent: str, path: str, hook: HookSettings, home: str) -> bool:
    """Add the hook to a settings file, or bring it up to date. Return whether the file changed."""
    with _as_the_user(hook.options.user):
        os.makedirs(hook.state_dir or default_state(home), 0o700, exist_ok=True)
        return _edit(path, DIALECTS[agent], hook_command(agent, hook))


def uninstall_hook(agent: str, path: str, user: str | None) -> bool:
    with _as_the_user(user):
        return _edit(path, DIALECTS[agent], None)
