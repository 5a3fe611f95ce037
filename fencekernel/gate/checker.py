"""Says yes, ask or no to what a tool call needs, and why."""

import os
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from fencekernel.agents.tools import ToolRequest
from fencekernel.gate.policy_cache import IndexedPolicy
from fencekernel.model.errors import InputError
from fencekernel.model.paths import is_within, normalise
from fencekernel.policy.decide import Action, Decision
from fencekernel.policy.path_patterns import SYSTEM_FOLDERS, is_program, resolve_links
from fencekernel.policy.suggest import suggest_grant
from fencekernel.text.display import first_and_count, printable, shorten
from fencekernel.text.masking import mask

Answer = Literal["allow", "ask", "deny"]
MAX_NEEDS = 5000
_MAX_REASONS = 5
_STREAMS = re.compile(r"/dev/(?:std(?:in|out|err)|fd/\d+)")
_VERBS = {"read": "read", "write": "write", "exec": "run", "connect": "connect to"}


class Requirement(NamedTuple):
    # An action of `decide`. Or: "mention" of what may be a file, "secret" for a path that matters only if it
    # is one, and "destructive" or "unparsed", whose target says why.
    action: str
    target: str
    folder: str = "/"


class Verdict(NamedTuple):
    """`answer` is "allow" for what the manifest declares, "deny" for what is protected, and else "ask"."""

    answer: Answer
    reason: str = ""

    @property
    def allowed(self) -> bool:
        return self.answer == "allow"

    def __bool__(self) -> bool:
        return self.allowed


ALLOWED = Verdict("allow")


class Checker:
    def __init__(self, indexed: IndexedPolicy, home: str, state: str | None = None) -> None:
        """`state` is the folder of our own records, which no tool may change."""
        self.indexed, self._policy = indexed, indexed.policy
        self._home = home
        self._state = state and os.path.realpath(state)

    def _requirements(self, request: ToolRequest) -> Iterator[Requirement]:
        yield from (Requirement(action, path, request.folder) for action, path in request.paths)
        yield from (Requirement("connect", url, request.folder) for url in request.urls)
        for command in request.commands:
            # Only a shell call pays for importing the parser.
            from fencekernel.gate.shell.effects import CommandEffects

            yield from CommandEffects(request.folder, self._home).needs(command)

    def check(self, request: ToolRequest) -> Verdict:
        """Return the worst answer to anything that the call needs, with the reasons for it."""
        verdicts: dict[Requirement, Verdict] = {}
        for count, need in enumerate(self._requirements(request)):
            if count >= MAX_NEEDS:
                verdicts[need] = Verdict("ask", f"it names more than {MAX_NEEDS:,} things")
                break
            if need not in verdicts:
                verdicts[need] = self._check(need)
        for answer in ("deny", "ask"):
            if reasons := list(
                dict.fromkeys(each.reason for each in verdicts.values() if each.answer == answer)
            ):
                shown = (
                    printable(shorten(reason, 1000)) for reason in first_and_count(reasons, _MAX_REASONS)
                )
                return Verdict(answer, "; ".join(shown))
        return ALLOWED

    def _check(self, need: Requirement) -> Verdict:
        action, target, folder = need
        if action == "destructive":
            return Verdict("deny", f"this command is refused, because {target}")
        if action == "unparsed":
            return Verdict("ask", f"this cannot be checked, because {target}")
        if "\0" in target or re.search("[\ud800-\udc7f\udd00-\udfff]", target + folder):
            return Verdict("deny", "a name in it is not text")
        if action == "connect":
            return self._connection(target, folder)
        if action == "exec":
            return self._program(target, folder)
        return ALLOWED if _STREAMS.fullmatch(target) else self._file(action, target, folder)

    def _whole(self, path: str, folder: str) -> str:
        if path[:1] == "~":
            name, slash, rest = path.partition("/")
            path = (self._home if name == "~" else os.path.expanduser(name)) + slash + rest
        return re.sub(r"^/proc/(?:self|thread-self|\d+)/root(?=/)", "", os.path.join(folder, path))

    def _file(self, kind: str, target: str, folder: str) -> Verdict:
        whole = self._whole(target, folder)
        # The kernel follows a link before a .. after it. A tool may tidy the path first.
        paths = dict.fromkeys(resolve_links(each)[0] for each in (whole, normalise(whole)))
        action: Action = "write" if kind == "write" else "read"
        verdicts = []
        for path in paths:
            if action == "write" and self._state and is_within(path, self._state):
                return Verdict("deny", f"it may not write {mask(path)}, which is the record of its own calls")
            shown = path.rstrip("/") + "/" if os.path.isdir(path) else path
            decision = self.indexed.decide(action, shown)
            is_guess = kind in ("mention", "secret")
            counts = (os.path.lexists(path) and kind == "mention") or (
                decision.origin and ("/" in target or kind == "secret")
            )
            if not is_guess or counts:
                verdicts.append(self._verdict(decision, action, shown))
        return max(verdicts, key=lambda each: ("allow", "ask", "deny").index(each.answer), default=ALLOWED)

    def _program(self, name: str, folder: str) -> Verdict:
        folders = [
            *filter(None, os.environ.get("PATH", "").split(":")),
            f"{self._home}/.local/bin",
            *SYSTEM_FOLDERS,
        ]
        paths = (
            [self._whole(name, folder)]
            if "/" in name
            else [os.path.join(folder, each, name) for each in folders]
        )
        found = [path for path in paths if is_program(path)] or [
            paths[0] if "/" in name else f"/usr/bin/{name}"
        ]
        # The agent's shell may have another search path than ours.
        decisions = [self.indexed.decide("exec", resolve_links(path)[0]) for path in dict.fromkeys(found)]
        if any(each.allowed for each in decisions):
            return ALLOWED
        return self._verdict(decisions[0], "exec", found[0] if "/" in name else name)

    def _connection(self, target: str, folder: str) -> Verdict:
        if target[:5].lower() == "file:":
            from urllib.parse import unquote

            path = re.sub(r"(?s)^//[^/]*|[?#].*", "", target[5:])
            return self._check(Requirement("read", unquote(path) or "/", folder))
        # Browsers and curl disagree on where such a host ends.
        if re.match(r"[^/]*//[^/?#]*\\", target):
            return Verdict("ask", f"this cannot be checked, because {mask(target)} has a \\ in its host")
        try:
            return self._verdict(self.indexed.decide("connect", target), "connect", target)
        except InputError:
            return Verdict("ask", f"this cannot be checked, because {mask(target)} names no valid host")

    def _verdict(self, decision: Decision, action: Action, target: str) -> Verdict:
        if decision.allowed:
            return ALLOWED
        shown = mask(target)
        if decision.origin:
            return Verdict("deny", f"it may not {_VERBS[action]} {shown} ({decision.reason})")
        fix = suggest_grant(self._policy, decision, action, target)
        advice = f". To allow it, {mask(fix)} in {self._policy.source}" if fix else ""
        return Verdict("ask", f"the manifest does not let it {_VERBS[action]} {shown}{advice}")
