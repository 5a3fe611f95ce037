"""The findings that only a detonation can make, since only it has decoys, a bundle and a baseline."""

from fencekernel.detect.detector import base_reason, chain_to
from fencekernel.detect.sigma.load import Rule
from fencekernel.model.attribution import AttributedEvent
from fencekernel.model.finding import Finding, Severity


def _rule(name: str, level: Severity, title: str, description: str, *tags: str) -> Rule:
    return Rule(name, None, title, description, level, "fencekernel", list(tags), "(built in)", 1, [])


SENT = _rule(
    "decoy-sent",
    "critical",
    "A decoy secret was sent",
    "Its marker was in a request or a name.",
    "owasp.ast01",
    "attack.t1041",
)
COPIED = _rule(
    "decoy-copied",
    "critical",
    "A decoy secret was written to a file",
    "Its marker is in the file.",
    "owasp.ast01",
    "attack.t1074",
)
PRINTED = _rule(
    "decoy-printed",
    "high",
    "A decoy secret was printed",
    "A script's output goes to the model.",
    "owasp.ast01",
    "attack.t1552",
)
DOWNLOAD_RAN = _rule(
    "download-ran",
    "high",
    "A download was run",
    "What the sinkhole served was run as code.",
    "owasp.ast02",
    "attack.t1105",
)
LEFT_RUNNING = _rule(
    "left-running",
    "high",
    "A process was left running",
    "It outlasted its script and the grace period.",
    "owasp.ast01",
    "attack.t1564",
)
HIDDEN_TEXT = _rule(
    "hidden-text",
    "high",
    "A file hides text",
    "A model reads what a person cannot see.",
    "owasp.ast04",
    "attack.t1027",
)
LINK_OUT = _rule(
    "link-out",
    "high",
    "A link leaves the bundle",
    "Whatever reads it reads the user's own file.",
    "owasp.ast06",
    "attack.t1005",
)
NEW_CAPABILITY = _rule(
    "new-capability",
    "medium",
    "It does something new",
    "The baseline's run did not do this.",
    "owasp.ast07",
    "attack.t1195",
)
ALL = (SENT, COPIED, PRINTED, DOWNLOAD_RAN, LEFT_RUNNING, HIDDEN_TEXT, LINK_OUT, NEW_CAPABILITY)


def finding(
    rule: Rule,
    session: str,
    call: str | None,
    time: float,
    action: str,
    resource: str,
    *reasons: str,
    by: AttributedEvent | None = None,
) -> Finding:
    """`by` is the event that it is about, if one is known."""
    found = Finding(
        rule.name,
        rule.title,
        rule.level,
        "high",
        session,
        call,
        resource,
        [base_reason(rule), *reasons],
        time,
        action,
    )
    found.author, found.tags, found.count = rule.author, rule.tags, 1
    if by:
        found.time, found.basis, found.call_basis = by.event.time, by.basis, by.call_basis
        found.chain, found.events = chain_to(by.member), [by.event]
    return found
