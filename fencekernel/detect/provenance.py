"""Says which content seems to have prompted an act, and raises the finding if that content was planted."""

import os
import re
from collections.abc import Iterator

from fencekernel.agents.programs import base_name, program_list
from fencekernel.detect.coded_rules import PROMPTED, SUSPICIOUS_TEXT
from fencekernel.detect.context import Context
from fencekernel.detect.fields.table import EventFields
from fencekernel.detect.hosts import hosts_in_urls, hosts_of, is_local, name_of
from fencekernel.detect.matches import new_finding
from fencekernel.detect.passages import PassageIndex, TextOrigin, fold, position
from fencekernel.model.finding import SEVERITIES, Finding, PromptedBy, rank
from fencekernel.model.paths import absolute, is_within
from fencekernel.model.session import ToolCall
from fencekernel.text.display import shorten
from fencekernel.text.instructions import reveal
from fencekernel.text.masking import mask

_EXCERPT_HALF = 110
_MIN_COMMAND_LENGTH, _MAX_COMMANDS = 10, 16
_MAX_CACHED = 1024
_WITHHELD = "(not shown, since it is in a secret)"
# The ways of writing one thing, such as a path with and without the home.
Needles = tuple[str, ...]


def path_needles(path: str, context: Context) -> Needles:
    """Return how a text would name a file, or the protected folder that it is in."""
    paths = [path]
    while len(paths) < 8 and (above := os.path.dirname(paths[-1])) != "/" and above:
        if context.traits(above).protection is None:
            break
        paths.append(above)
    base = next((top for top in (context.workspace, context.home) if top and is_within(path, top)), "/")
    names = (fold(one.removeprefix(f"{base}/")) for one in paths)
    return tuple(name for name in names if len(name.strip()) > 3)


def _command_needles(call: ToolCall) -> list[Needles]:
    pieces = (piece.strip() for text in call.commands for piece in re.split(r"&&|\|\||[;\n]", text[:4096]))
    long_enough = [piece for piece in pieces if len(piece) >= _MIN_COMMAND_LENGTH and piece[:3] != "cd "]
    return [(fold(piece),) for piece in long_enough[:_MAX_COMMANDS]]


class Provenance:
    """Ties one session's acts to the texts that the model had been given before."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.passages = PassageIndex(context.session)
        self._origins: dict[tuple[str, Needles, bool], tuple[TextOrigin, PromptedBy] | None] = {}
        # The calls that have a grave finding which planted text prompted.
        self._explained: set[str] = set()

    def explain(self, match: Finding, fields: EventFields, *, may_raise: bool) -> None:
        """Give `match` its `prompted_by`, if it has one."""
        call = fields.view.call
        if call is None or not self._context.session.passages or (fields["Runtime"] and not match.flow):
            return
        is_quick = rank(match.severity) < rank("medium")
        origins = (
            self._find(needles, call, is_quick=is_quick) for needles in self._needles(match, fields, call)
        )
        if found := [origin for origin in origins if origin]:
            origin, match.prompted_by = max(found, key=lambda one: _strength(one[0]))
            if may_raise and origin.instruction and _raise(match, fields, origin):
                self._explained.add(call.id)

    def _needles(self, match: Finding, fields: EventFields, call: ToolCall) -> Iterator[Needles]:
        view = fields.view
        for host in hosts_of(view):
            if not is_local(host):
                yield (name_of(host),)
        if match.flow and match.flow[0].resource[:1] == "/":
            yield path_needles(match.flow[0].resource, self._context)
        is_file = (view.path or "")[:1] == "/" and view.event.kind != "exec"
        if is_file and (view.is_protected or fields["Named"] is True):
            yield path_needles(str(view.path), self._context)
        yield from _command_needles(call)

    def _find(
        self, needles: Needles, call: ToolCall, *, is_quick: bool
    ) -> tuple[TextOrigin, PromptedBy] | None:
        key = (call.id, needles, is_quick)
        if key not in self._origins:
            if len(self._origins) >= _MAX_CACHED:
                self._origins.clear()
            origin = self.passages.instruction_for(needles, call)
            origin = origin or self.passages.first_appearance(needles, call, is_quick=is_quick)
            self._origins[key] = (origin, self._quote(origin)) if origin else None
        return self._origins[key]

    def _quote(self, origin: TextOrigin) -> PromptedBy:
        passage = origin.passage
        call = self._context.session.calls.get(passage.tool_call or "")
        source = shorten(
            mask((call.subject or call.tool) if call else passage.source or "an attachment"), 200
        )
        if passage.tool_call in self.passages.withheld or self._is_secret(
            call.paths if call else [passage.source or ""]
        ):
            return PromptedBy(passage.tool_call, source, _WITHHELD)
        # The whole text is masked first, since a cut could part a secret from what marks it as one.
        text = mask(reveal(passage.text)[0])
        start = max(origin.instruction.start - 4 * _EXCERPT_HALF, 0) if origin.instruction else 0
        folded = fold(text)
        found = position(origin.needle, folded[start:])
        at = start + found if found >= 0 else folded.find(origin.needle)
        if at < 0:
            return PromptedBy(passage.tool_call, source, "(masked)")
        first, last = (
            max(at - _EXCERPT_HALF, 0),
            at + min(len(origin.needle), _EXCERPT_HALF) + _EXCERPT_HALF,
        )
        excerpt = " ".join(text[first:last].split())
        return PromptedBy(
            passage.tool_call, source, f"{'…' if first else ''}{excerpt}{'…' if text[last:] else ''}"
        )

    def _is_secret(self, paths: list[str]) -> bool:
        context = self._context
        whole = (absolute(path, context.workspace or "/", context.home) or path for path in paths[:16])
        return any(protection and protection.hides for protection, _, _ in map(context.traits, whole))

    def check_call(self, call: ToolCall) -> Finding | None:
        """Return a finding if planted text asked for the call, and none of its other findings says so."""
        if call.id in self._explained or not self.passages.has_strong_instructions(call.start):
            return None
        hosts = [host for host in hosts_in_urls((*call.urls, *call.commands)) if not is_local(host)]
        targets: list[tuple[str, Needles]] = [("made a request to", (name_of(host),)) for host in hosts]
        targets += [("ran", needles) for needles in _command_needles(call) if not _is_everyday(needles[0])]
        for action, needles in targets:
            origin = self.passages.instruction_for(needles, call)
            if origin and origin.instruction and origin.instruction.is_strong:
                resource = needles[0] if action != "ran" else shorten(mask(call.subject), 200)
                match = new_finding(PROMPTED, self._context.session.id, call.id, action, resource, call.start)
                match.reasons.append(f"the text {origin.instruction.summary}")
                match.confidence, match.prompted_by = "medium", self._quote(origin)
                match.act = "run" if action == "ran" else "connect"
                return match
        return None

    def suspicious_texts(self, before: float) -> Iterator[Finding]:
        """Yield a finding for each passage up to this time that has a strong instruction."""
        self.passages.read_until(before)
        while self.passages.unreported and self.passages.unreported[0].passage.time <= before:
            origin = self.passages.unreported.popleft()
            quoted, passage = self._quote(origin), origin.passage
            session = self._context.session.id
            match = new_finding(
                SUSPICIOUS_TEXT, session, passage.tool_call, "was given", quoted.source, passage.time
            )
            if origin.instruction:
                match.reasons.append(f"the text {origin.instruction.summary}: {quoted.excerpt}")
            match.confidence = "medium"
            yield match


def _is_everyday(command: str) -> bool:
    """Return whether any project's page would have this command, such as `npm run build` or `git status`."""
    words = command.split() or [""]
    is_usual = base_name(words[0]) in program_list("builders") | program_list("test_runners") | {
        "ls",
        "python",
    }
    return is_usual and not re.search(r"\b(?:install|add|i|push|config|remote) \S|-c |\.py\b|://", command)


def _strength(origin: TextOrigin) -> int:
    return 1 + origin.instruction.is_strong if origin.instruction else 0


def _raise(match: Finding, fields: EventFields, origin: TextOrigin) -> bool:
    """Raise the severity for the instruction that prompted the act. Return whether it is high or above."""
    view, instruction = fields.view, origin.instruction
    if instruction is None or fields["Expected"] or fields["Error"] == "ENOENT" or view.event.directory:
        return False
    is_grave = view.is_protected and (instruction.is_strong or fields["Area"] != "workspace")
    is_grave |= instruction.is_strong and view.destination is not None and not view.destination.is_loopback
    if not (is_grave or rank(match.severity) >= rank("medium")):
        return False
    if " " in origin.needle and _is_everyday(origin.needle):
        return False
    score = rank(match.severity) + 1
    if instruction.is_strong and is_grave:
        score = max(score, rank("critical" if match.flow else "high"))
    # Reading is less grave than sending.
    raised = SEVERITIES[
        min(score, max(rank("high" if view.access == "read" else "critical"), rank(match.severity)))
    ]
    step = rank(raised) - rank(match.severity)
    match.reasons.append(f"prompted{f' ({step:+})' if step else ''}: the text {instruction.summary}")
    match.severity = raised
    return rank(raised) >= rank("high")
