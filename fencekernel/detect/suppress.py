"""Reads the user's suppressions. Each needs a reason and an expiry date, so that none is forgotten."""

from datetime import date
from fnmatch import fnmatchcase
from typing import NamedTuple

import yaml

from fencekernel.model.finding import Finding
from fencekernel.system.yamlfile import YamlFile, line_of

FORMAT_VERSION = 1
_REQUIRED = ("rule", "reason", "expires")
_PATTERNS = ("rule", "resource", "program", "session")


class Suppression(NamedTuple):
    """One entry of a suppression file: patterns for the findings that it hides."""

    patterns: dict[str, str]
    reason: str
    # The last day on which it holds.
    expires: date
    source: str
    line: int

    def covers(self, finding: Finding) -> bool:
        program = finding.chain[-1].exe or "" if finding.chain else ""
        values = {
            "rule": finding.rule,
            "resource": finding.resource,
            "program": program,
            "session": finding.session,
        }
        return all(
            values[key] == pattern or fnmatchcase(values[key], pattern)
            for key, pattern in self.patterns.items()
        )


def read_suppressions(path: str) -> list[Suppression]:
    file = YamlFile(path)
    top = file.mapping(file.root(FORMAT_VERSION, "suppressions"), ("schema", "suppress"), "the file")
    if not isinstance(top.get("suppress"), yaml.SequenceNode):
        raise file.error(None, "has no list under `suppress:`", "each entry needs rule, reason and expires")
    return [_suppression(file, node) for node in top["suppress"].value]


def _suppression(file: YamlFile, node: yaml.Node) -> Suppression:
    entry = file.mapping(node, (*_PATTERNS, "reason", "expires"), "a suppression")
    for key in (*_REQUIRED, *entry):
        if not isinstance(entry.get(key), yaml.ScalarNode) or not entry[key].value.strip():
            message = f"this suppression needs `{key}` as text"
            raise file.error(entry.get(key, node), message, f"add `{key}: ...`")
    try:
        expires = date.fromisoformat(entry["expires"].value)
    except ValueError:
        raise file.error(entry["expires"], "expires must be a date", "write it like 2027-03-31") from None
    patterns = {key: entry[key].value for key in _PATTERNS if key in entry}
    return Suppression(patterns, entry["reason"].value, expires, file.source, line_of(node))
