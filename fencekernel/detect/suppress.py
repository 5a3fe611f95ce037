"""The user's suppressions. Each has a reason and an end, so that none is forgotten for ever."""

from datetime import date
from fnmatch import fnmatchcase
from typing import NamedTuple

import yaml

from fencekernel.model.errors import InputError
from fencekernel.model.finding import Finding
from fencekernel.system import yamlfile
from fencekernel.system.yamlfile import line_of

FORMAT_VERSION = 1
_REQUIRED = ("rule", "reason", "expires")
_PATTERNS = ("rule", "resource", "program", "session")


class Suppression(NamedTuple):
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
    documents = yamlfile.compose(yamlfile.read_text(path), path)
    top = (
        yamlfile.known_pairs(documents[0], ("schema", "suppress"), path, "the file")
        if len(documents) == 1
        else {}
    )
    if not isinstance(top.get("suppress"), yaml.SequenceNode):
        raise InputError(
            "has no list under `suppress:`",
            source=path,
            line=1,
            hint="each entry needs rule, reason and expires",
        )
    if "schema" in top and top["schema"].value != str(FORMAT_VERSION):
        message = f"this fencekernel reads suppressions of schema {FORMAT_VERSION}"
        raise InputError(
            message, source=path, line=line_of(top["schema"]), hint="correct it, or upgrade fencekernel"
        )
    return [_suppression(node, path) for node in top["suppress"].value]


def _suppression(node: yaml.Node, path: str) -> Suppression:
    entry = yamlfile.known_pairs(node, (*_PATTERNS, "reason", "expires"), path, "a suppression")
    for key in (*_REQUIRED, *entry):
        if not isinstance(entry.get(key), yaml.ScalarNode) or not entry[key].value.strip():
            raise InputError(
                f"this suppression needs `{key}` as text",
                source=path,
                line=line_of(entry.get(key, node)),
                hint=f"add `{key}: ...`",
            )
    try:
        expires = date.fromisoformat(entry["expires"].value)
    except ValueError:
        raise InputError(
            "expires must be a date",
            source=path,
            line=line_of(entry["expires"]),
            hint="write it like 2027-03-31",
        ) from None
    patterns = {key: entry[key].value for key in _PATTERNS if key in entry}
    return Suppression(patterns, entry["reason"].value, expires, path, line_of(node))
