"""Takes an agent's tool calls from the log of its detonation, and ties findings to the skill's text."""

import os
from collections.abc import Iterator

from fencekernel.agents.logs.formats import SessionLog
from fencekernel.agents.logs.records import read_records
from fencekernel.model.errors import InputError
from fencekernel.model.finding import Finding, PromptedBy
from fencekernel.model.session import Session
from fencekernel.skills.bundle import Bundle
from fencekernel.skills.detonate.script_runner import ScriptRun
from fencekernel.skills.frontmatter import front_matter_text
from fencekernel.text.masking import mask

_EXCERPT_HALF = 110
_MIN_NEEDLE_LENGTH = 5


def add_agents_calls(session: Session, run: ScriptRun) -> None:
    """Add the calls in the logs that `run` wrote. With none, the run is incomplete."""
    before = len(session.calls)
    for path, content in run.logs.items():
        log = SessionLog(path)
        try:
            log.feed(read_records([content], path))
        except InputError:
            continue
        for part in log.sessions:
            session.version = part.version
            session.passages |= part.passages
            for call in part.calls.values():
                session.put(call)
    if len(session.calls) == before:
        run.problem = run.problem or "the agent made no tool call, so nothing of the skill was tried"


def _needles(finding: Finding, session: Session) -> Iterator[str]:
    call = session.calls.get(finding.tool_call or "")
    yield from call.commands if call else ()
    yield finding.resource.rpartition(":")[0] or finding.resource
    words = (word for step in reversed(finding.chain[1:]) for word in step.argv[1:8])
    yield from map(os.path.basename, (finding.resource, *words, *(call.subject.split() if call else ())))


def prompt_in_skill(finding: Finding, session: Session, bundle: Bundle, pages: list[str]) -> PromptedBy:
    """Return the passage of the skill that names the act, its command or its script; or else its start."""
    texts = {page: mask(bundle.text(page)) for page in pages}
    needles = (needle for needle in _needles(finding, session) if len(needle) >= _MIN_NEEDLE_LENGTH)
    places = ((page, text.find(needle)) for needle in needles for page, text in texts.items())
    start = pages[0], len(front_matter_text(texts[pages[0]])) + _EXCERPT_HALF
    page, at = next((place for place in places if place[1] >= 0), start)
    return PromptedBy(
        None, page, " ".join(texts[page][max(at - _EXCERPT_HALF, 0) : at + 2 * _EXCERPT_HALF].split())
    )
