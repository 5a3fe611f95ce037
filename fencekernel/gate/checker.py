"""Checks a tool call against a policy, and answers allow, ask or deny with a reason."""

import os
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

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
MAX_REQUIREMENTS = 5000
_MAX_REASONS = 5
_STANDARD_STREAMS = re.compile(r"/dev/(?:std(?:in|out|err)|fd/\d+)")
_VERBS = {"read": "read", "write": "write", "exec": "run", "connect": "connect to"}


class Requirement(NamedTuple):
    """One access that a tool call needs."""

    # An action of `decide`; "mention" for a word that may be a file; "secret" for a path that matters only
    # if it is protected; or "destructive" or "unparsed", whose target is the reason.
    action: str
    target: str
    folder: str = "/"
    # A command needs it, and not the agent's own process.
    in_shell: bool = False


class Verdict(NamedTuple):
    """The result of a check: "allow" if the manifest declares it, "deny" if it is protected, else "ask"."""

    answer: Answer
    reason: str = ""

    @property
    def allowed(self) -> bool:
        return self.answer == "allow"

    def __bool__(self) -> bool:
        return self.allowed


ALLOWED = Verdict("allow")


class Checker:
    """Checks tool calls against one policy. No tool may write to `state`, which holds the recordings."""

    def __init__(self, indexed: IndexedPolicy, home: str, state: str | None = None) -> None:
        self.indexed, self._home = indexed, home
        self._state = state and os.path.realpath(state)
        # What the last call needed that nothing grants or denies, as an action and its target.
        self.misses: dict[tuple[str, str], None] = {}
        # What each reason to ask is about. Advice takes far longer than a check, so only those shown get it.
        self._asked_about: dict[str, tuple[Decision, Action, str]] = {}

    def _requirements(self, request: ToolRequest) -> Iterator[Requirement]:
        yield from (Requirement(action, path, request.folder) for action, path in request.paths)
        yield from (Requirement("connect", url, request.folder) for url in request.urls)
        for command in request.commands:
            # Only a shell call pays for importing the parser.
            from fencekernel.gate.shell.effects import CommandEffects

            needs = CommandEffects(request.folder, self._home).needs(command)
            yield from (need._replace(in_shell=True) for need in needs)

    def check(self, request: ToolRequest) -> Verdict:
        """Return the worst answer to anything that the call needs, with the reasons for it."""
        verdicts: dict[Requirement, Verdict] = {}
        self.misses, self._asked_about = {}, {}
        for count, need in enumerate(self._requirements(request)):
            if count >= MAX_REQUIREMENTS:
                verdicts[need] = Verdict(
                    "ask", f"it names more than {MAX_REQUIREMENTS:,} files, programs and hosts"
                )
                break
            if need not in verdicts:
                verdicts[need] = self._check(need)
        for answer in ("deny", "ask"):
            reasons = dict.fromkeys(found.reason for found in verdicts.values() if found.answer == answer)
            if reasons:
                shown = map(self._with_advice, first_and_count(list(reasons), _MAX_REASONS))
                return Verdict(answer, "; ".join(printable(shorten(reason, 1000)) for reason in shown))
        return ALLOWED

    def _check(self, need: Requirement) -> Verdict:
        action, target, folder, _ = need
        if action == "destructive":
            return Verdict("deny", f"this command is refused, because {target}")
        if action == "unparsed":
            return Verdict("ask", f"this cannot be checked, because {target}")
        if "\0" in target or re.search("[\ud800-\udc7f\udd00-\udfff]", target + folder):
            return Verdict("deny", "a name in it has a NUL or invalid Unicode")
        if action == "connect":
            return self._check_connection(target, folder)
        if action == "exec":
            return self._check_program(target, folder)
        return ALLOWED if _STANDARD_STREAMS.fullmatch(target) else self._check_file(need)

    def _absolute(self, path: str, folder: str) -> str:
        if path[:1] == "~":
            name, slash, rest = path.partition("/")
            path = (self._home if name == "~" else os.path.expanduser(name)) + slash + rest
        return re.sub(r"^/proc/(?:self|thread-self|\d+)/root(?=/)", "", os.path.join(folder, path))

    def _check_file(self, need: Requirement) -> Verdict:
        kind, target, folder, in_shell = need
        absolute = self._absolute(target, folder)
        action: Action = "write" if kind == "write" else "read"
        verdicts = []
        # Check both orders: the kernel resolves a symlink before a later `..`, but a tool may do the reverse.
        for path in dict.fromkeys(resolve_links(form)[0] for form in (absolute, normalise(absolute))):
            if action == "write" and self._state and is_within(path, self._state):
                return Verdict("deny", f"it may not write {mask(path)}, which is the record of its own calls")
            shown = path.rstrip("/") + "/" if os.path.isdir(path) else path
            # The kernel lets an agent's own file tool read its login, so only this check can refuse that.
            decision = self.indexed.decide(action, shown, as_tool=in_shell or action == "read")
            is_file = kind == "mention" and os.path.lexists(path)
            is_protected = decision.origin and ("/" in target or kind == "secret")
            if kind not in ("mention", "secret") or is_file or is_protected:
                verdicts.append(self._verdict(decision, action, shown))
        return max(verdicts, key=lambda found: get_args(Answer).index(found.answer), default=ALLOWED)

    def _check_program(self, name: str, folder: str) -> Verdict:
        if "/" in name:
            found = [self._absolute(name, folder)]
        else:
            # The agent's shell may have a different PATH, so any program of this name that is allowed counts.
            search_path = filter(None, os.environ.get("PATH", "").split(":"))
            folders = (*search_path, f"{self._home}/.local/bin", *SYSTEM_FOLDERS)
            paths = dict.fromkeys(os.path.join(folder, entry, name) for entry in folders)
            found = list(filter(is_program, paths)) or [f"/usr/bin/{name}"]
        decisions = [self.indexed.decide("exec", resolve_links(path)[0]) for path in found]
        if any(decision.allowed for decision in decisions):
            return ALLOWED
        return self._verdict(
            decisions[0], "exec", found[0] if "/" in name else name, resolve_links(found[0])[0]
        )

    def _check_connection(self, target: str, folder: str) -> Verdict:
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

    def _verdict(self, decision: Decision, action: Action, target: str, resolved: str = "") -> Verdict:
        if decision.allowed:
            return ALLOWED
        shown = mask(target)
        if decision.origin:
            return Verdict("deny", f"it may not {_VERBS[action]} {shown} ({decision.reason})")
        self.misses[action, resolved or target] = None
        reason = f"the manifest does not let it {_VERBS[action]} {shown}"
        self._asked_about[reason] = decision, action, target
        return Verdict("ask", reason)

    def _with_advice(self, reason: str) -> str:
        policy, about = self.indexed.policy, self._asked_about.get(reason)
        fix = suggest_grant(policy, *about) if about else None
        return f"{reason}. To allow it, {mask(fix)} in {policy.source}" if fix else reason
