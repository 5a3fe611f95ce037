"""Decides whether Gemini CLI may be asked about a call.

A hook's "ask" replaces Gemini's own decision, even a denial, and waits for ever if nobody is there.
"""

import glob
import os
import re
from collections.abc import Iterator

from fencekernel.agents.tools import ToolRequest
from fencekernel.gate.agent_process import words_of
from fencekernel.model.errors import FencekernelError
from fencekernel.system.files import open_stored

_SYSTEM_FOLDER = "/etc/gemini-cli"
_HEADLESS_OR_POLICY = re.compile(
    rb"(?is)(?:-[a-z]*p|--(?:prompt|(?:admin-?)?policy|(?:experimental-?)?acp))(?:=.*)?"
)
_NARROWING_SETTING = rb'"(?:core|coreTools|exclude|excluded|excludeTools|policyPaths|adminPolicyPaths)"\s*:'


def _is_interactive(pid: int) -> bool:
    if "true" in (os.environ.get("CI"), os.environ.get("GITHUB_ACTIONS")):
        return False
    on_terminal = all(re.match("/dev/(?:pts/|tty)", os.readlink(f"/proc/{pid}/fd/{n}")) for n in (0, 1))
    return on_terminal and not any(map(_HEADLESS_OR_POLICY.fullmatch, words_of(pid)))


def _own_rules(home: str, workspace: str) -> Iterator[tuple[str, bytes]]:
    """Yield each file that Gemini takes rules from, with a pattern for those that may deny."""
    for folder in (
        _SYSTEM_FOLDER,
        f"{os.environ.get('GEMINI_CLI_HOME') or home}/.gemini",
        f"{workspace}/.gemini",
    ):
        for names, pattern in (
            (("policies/*.toml", "extensions/*/policies/*.toml"), rb"deny"),
            (
                ("settings.json", "system-defaults.json", "extensions/*/gemini-extension.json"),
                _NARROWING_SETTING,
            ),
        ):
            paths = (path for name in names for path in glob.glob(f"{glob.escape(folder)}/{name}"))
            yield from ((path, pattern) for path in paths)
    for name in ("GEMINI_CLI_SYSTEM_SETTINGS_PATH", "GEMINI_CLI_SYSTEM_DEFAULTS_PATH"):
        yield from [(os.environ[name], _NARROWING_SETTING)] if os.environ.get(name) else []


def may_ask(request: ToolRequest, pid: int, home: str, workspace: str) -> bool:
    """Return true only if a person is there, and Gemini has no rule that might deny the call."""
    # Plan mode denies its file tools, and a hook is not told the mode.
    if request.kind == "write":
        return False
    try:
        for path, pattern in _own_rules(home, workspace):
            with open(path, "rb", opener=open_stored) as file:
                if re.search(pattern, file.read()):
                    return False
        return _is_interactive(pid)
    except (OSError, FencekernelError):
        return False
