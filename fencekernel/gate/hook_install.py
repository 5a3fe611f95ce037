"""Puts the hook into an agent's settings, and takes it out. All else in them stays."""

import json
import os
import re
import stat
from typing import Any, NamedTuple

from fencekernel.gate.hook import TIMEOUT_SECONDS
from fencekernel.gate.policy_cache import replace_file
from fencekernel.model.errors import InputError, unwritable
from fencekernel.system.yamlfile import read_text

_OURS = re.compile(r"(?:^|[/ ])fencekernel'? hook ")


class Layout(NamedTuple):
    # Under the home or the project.
    file: str
    # The variable that moves its folder.
    variable: str
    events: tuple[str, ...]
    timeout: int


_SECONDS = TIMEOUT_SECONDS + 15
LAYOUTS = {
    "claude-code": Layout(
        ".claude/settings.json",
        "CLAUDE_CONFIG_DIR",
        ("PreToolUse", "PostToolUse", "PostToolUseFailure", "SessionEnd"),
        _SECONDS,
    ),
    "codex": Layout(".codex/hooks.json", "CODEX_HOME", ("PreToolUse", "PostToolUse"), _SECONDS),
    "gemini": Layout(".gemini/settings.json", "", ("BeforeTool", "AfterTool", "SessionEnd"), _SECONDS * 1000),
}


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return members


def _load(path: str) -> tuple[str, dict[str, Any]]:
    text = read_text(path) if os.path.lexists(path) else ""
    hint = "mend it, or take its comments out: rewriting it would lose them. Nothing was changed"
    try:
        settings = json.loads((text.strip() and text) or "{}", object_pairs_hook=_unique)
        json.dumps(settings, allow_nan=False)
    except (ValueError, RecursionError) as error:
        why, line = getattr(error, "msg", str(error)), getattr(error, "lineno", None)
        raise InputError(f"is not plain JSON: {why.lower()}", source=path, line=line, hint=hint) from None
    hooks = settings.get("hooks", {}) if isinstance(settings, dict) else None
    if not isinstance(hooks, dict):
        raise InputError('must be an object, and so must its "hooks"', source=path, line=1, hint="mend it")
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


def edit(path: str, layout: Layout, command: str | None) -> bool:
    """With no `command`, remove ours. Return whether the file changed."""
    text, settings = _load(path)
    before, had_any = json.dumps(settings, sort_keys=True), bool(settings.get("hooks"))
    _remove(settings.get("hooks", {}))
    for event in layout.events if command else ():
        groups = settings.setdefault("hooks", {}).setdefault(event, [])
        if not isinstance(groups, list):
            raise InputError(f"hooks.{event} must be a list", source=path, hint="mend it")
        groups.append({"hooks": [{"type": "command", "command": command, "timeout": layout.timeout}]})
    if had_any and not settings["hooks"]:
        del settings["hooks"]
    if json.dumps(settings, sort_keys=True) == before:
        return False
    indent = re.search(r"(?m)^[ \t]+(?=\")", text)
    after = json.dumps(settings, indent=indent[0] if indent else 2, ensure_ascii=False) + "\n"
    after = after.encode(errors="backslashreplace").decode()
    try:
        # A dotfile manager's link stays a link.
        real = os.path.realpath(path)
        mode = stat.S_IMODE(os.stat(real).st_mode) if os.path.exists(real) else 0o600
        replace_file(real, after.replace("\n", "\r\n") if "\r\n" in text else after, mode)
        os.chmod(real, mode)
    except OSError as error:
        raise unwritable(path, error) from None
    return True
