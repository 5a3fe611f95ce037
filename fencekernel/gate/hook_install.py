"""Adds the hook to an agent's settings file, or removes it, and keeps every other setting."""

import json
import os
import re
import shlex
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from fencekernel.agents.behaviour import known_agents
from fencekernel.agents.hook_dialects import DIALECTS, HookDialect
from fencekernel.gate.hook import KEEP_DAYS, TIMEOUT_SECONDS, HookSettings
from fencekernel.model.errors import InputError
from fencekernel.model.json_values import mapping, mappings
from fencekernel.model.paths import default_state
from fencekernel.policy.options import ManifestOptions
from fencekernel.system.files import as_user, edit_file, make_folder, writing
from fencekernel.system.users import find_user, local_home, sudo_caller
from fencekernel.system.yamlfile import read_text

_HOOK_COMMAND = re.compile(r"(?:^|[/ ])fencekernel'? hook ")


def _reject_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return members


def _load(path: str) -> tuple[str, dict[str, Any]]:
    text = read_text(path) if os.path.lexists(path) else ""
    hint = "fix it, or take its comments out: rewriting it would lose them. Nothing was changed"
    try:
        settings = json.loads(text if text.strip() else "{}", object_pairs_hook=_reject_repeated_keys)
        json.dumps(settings, allow_nan=False)
    except (ValueError, RecursionError) as error:
        why, line = getattr(error, "msg", str(error)), getattr(error, "lineno", None)
        raise InputError(f"is not plain JSON: {why.lower()}", source=path, line=line, hint=hint) from None
    if not isinstance(settings, dict) or not isinstance(settings.get("hooks", {}), dict):
        raise InputError('must be an object, and so must its "hooks"', source=path, line=1, hint="fix it")
    return text, settings


def _is_ours(handler: object) -> bool:
    command, args = mapping(handler).get("command"), mapping(handler).get("args")
    words = [command, *args] if isinstance(args, list) else [command]
    return _HOOK_COMMAND.search(" ".join(map(str, words)) + " ") is not None


def _remove_our_hooks(hooks: dict[str, Any]) -> None:
    for event, groups in list(hooks.items()):
        for group in mappings(groups):
            handlers = group.get("hooks")
            if isinstance(handlers, list) and any(map(_is_ours, handlers)):
                handlers[:] = [handler for handler in handlers if not _is_ours(handler)]
                if not handlers:
                    groups.remove(group)
                if not groups:
                    del hooks[event]


def _edit(path: str, dialect: HookDialect, command: str | None) -> bool:
    """Replace our hook with `command`, or with None remove it. Return whether the file changed."""
    text, settings = _load(path)
    before, had_any = json.dumps(settings, sort_keys=True), bool(settings.get("hooks"))
    _remove_our_hooks(settings.get("hooks", {}))
    timeout = (TIMEOUT_SECONDS + 15) * dialect.timeout_units_per_second
    if command:
        for event in dialect.events:
            groups = settings.setdefault("hooks", {}).setdefault(event, [])
            if not isinstance(groups, list):
                raise InputError(f"hooks.{event} must be a list", source=path, hint="fix it")
            limit = (event in dialect.session_end and dialect.session_end_timeout) or timeout
            groups.append({"hooks": [{"type": "command", "command": command, "timeout": limit}]})
    if had_any and not settings["hooks"]:
        del settings["hooks"]
    if json.dumps(settings, sort_keys=True) == before:
        return False
    indent = re.search(r"(?m)^[ \t]+(?=\")", text)
    after = json.dumps(settings, indent=indent[0] if indent else 2, ensure_ascii=False) + "\n"
    after = after.encode(errors="backslashreplace").decode()
    with writing(path):
        edit_file(path, after.replace("\n", "\r\n") if "\r\n" in text else after)
    return True


class HookPlaces(NamedTuple):
    """Which settings files to edit. Empty `agents` selects every agent whose folder exists."""

    agents: tuple[str, ...]
    project: bool
    settings: str | None


def settings_files(places: HookPlaces, options: ManifestOptions) -> dict[str, str]:
    """Return the settings file of each selected agent."""
    home, files = local_home(options.home, options.user), {}
    for name, dialect in DIALECTS.items():
        agent = known_agents()[name]
        moved = None if options.names_home else agent.moved_folder(os.environ)
        folder = moved or f"{home}/{agent.folder}"
        if name in places.agents or (not places.agents and os.path.isdir(folder)):
            if places.project:
                folder = os.path.abspath(f"{options.workspace or '.'}/{agent.folder}")
            files[name] = places.settings or f"{folder}/{dialect.settings_file}"
    if not files or (places.settings and len(files) > 1):
        hint = f"pass --agent with one of: {', '.join(DIALECTS)}"
        raise InputError("it is not clear which agent is meant", hint=hint)
    return files


def hook_command(agent: str, hook: HookSettings) -> str:
    """Return the shell command that the agent is to run."""
    script = os.path.abspath(sys.argv[0])
    installed = os.path.join(os.path.dirname(sys.executable), "fencekernel")
    found = [path for path in (script, installed) if path.endswith("/fencekernel") and os.path.isfile(path)]
    # Without -P, a `fencekernel` package in the agent's working directory would run instead.
    words = [*(found[:1] or [sys.executable, "-P", "-m", "fencekernel"]), "hook", "--agent", agent]
    options = hook.options
    paths = {"--manifest": hook.manifest, "--state-dir": hook.state_dir, "--workspace": options.workspace}
    for flag, path in (paths | {"--home": options.home, "--binary": options.binary}).items():
        if path:
            words += [flag, path if flag == "--binary" and "/" not in path else os.path.abspath(path)]
    words += [flag for flag, is_set in (("--observe", hook.observe), ("--trust", options.trust)) if is_set]
    words += ["--keep-days", str(hook.keep_days)] if hook.keep_days != KEEP_DAYS else []
    # A hook that cannot start exits 126 or 127, which the agent would take as permission.
    return f"{shlex.join(words)} || exit 2"


def _drop_privileges(user: str | None) -> AbstractContextManager[None]:
    name = (user or sudo_caller()) if os.geteuid() == 0 else None
    return as_user(find_user(name).pw_uid) if name else nullcontext()


def install_hook(agent: str, path: str, hook: HookSettings, home: str) -> bool:
    """Add the hook to a settings file, or bring it up to date. Return whether the file changed."""
    with _drop_privileges(hook.options.user):
        make_folder(hook.state_dir or default_state(home))
        return _edit(path, DIALECTS[agent], hook_command(agent, hook))


def uninstall_hook(agent: str, path: str, user: str | None) -> bool:
    with _drop_privileges(user):
        return _edit(path, DIALECTS[agent], None)
