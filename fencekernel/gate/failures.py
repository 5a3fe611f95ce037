"""Tells an agent why a call failed, when its output shows a refusal that the policy in force explains."""

import os
import re
import shlex
from collections.abc import Iterator

from fencekernel.agents.tools import ToolRequest
from fencekernel.gate.checker import Checker
from fencekernel.gate.live_checker import LiveChecker

_REFUSED = r"(?i)permission denied|\bEACCES\b|operation not permitted|\b403\b"
# A path between quotes, or between colons as in `cat: /etc/fstab: Permission denied`.
_PATH = r"""['"‘`]([^'"’`\n]{1,1024})['"’]|(?:^|: |(?:open|create|mkdir) )([^\s:'"‘`]{1,1024})(?=: )"""  # noqa: RUF001
_CHANGES = r"(?i)creat|writ|mkdir|touch|remov|unlink|renam|move"
_MAX_OUTPUT, _MAX_LINES = 50_000, 5


def refused_lines(output: object) -> list[str]:
    """Return the first lines that tell of a refusal, in a tool's result of any shape."""
    if isinstance(output, dict | list):
        parts = output.values() if isinstance(output, dict) else output
        return [line for part in parts if isinstance(part, str) for line in refused_lines(part)][:_MAX_LINES]
    text = output[-_MAX_OUTPUT:] if isinstance(output, str) else ""
    lines = text.splitlines() if re.search(_REFUSED, text) else []
    return [line[:4096] for line in lines if re.search(_REFUSED, line)][:_MAX_LINES]


def _accesses(line: str, folder: str, checker: Checker) -> Iterator[tuple[str, str]]:
    """Yield the access that the line most likely tells of. The kernel's own record is not ours to read."""
    for name in [quoted or bare for quoted, bare in re.findall(_PATH, line)][-1:]:
        path = os.path.join(folder, name)
        if not os.path.lexists(path):
            yield from [("write", path)] if "/" in name or re.search(_CHANGES, line) else []
        elif re.search(_CHANGES, line.replace(name, "")):
            yield "write", path
        elif os.path.isfile(path) and os.stat(path).st_mode & 0o111 and re.match(r"\S*sh: |.*spawn", line):
            yield "exec", path
        else:
            may_read = checker.check(ToolRequest("", folder).add("read", [path]))
            yield "write" if may_read else "read", path


def explain_failure(lines: list[str], request: ToolRequest, live: LiveChecker) -> str:
    """Return a text for the agent, or none if the policy explains nothing."""
    checker, seen = live.checker(), ToolRequest(request.tool, request.folder)
    if not live.source.subject:
        return ""
    for action, path in (access for line in lines for access in _accesses(line, request.folder, checker)):
        if action == "exec":
            seen.add(action, [shlex.quote(path)])
        else:
            seen.add(action, [path])
    for candidate in (seen, request):
        if not (verdict := checker.check(candidate)) and (verdict.answer == "deny" or checker.misses):
            return f"fencekernel confines this session, and {live.with_advice(verdict, checker).reason}"
    return ""
