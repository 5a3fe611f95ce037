"""Reads the YAML cases of `fencekernel test`. docs/testing.md defines them."""

import os
import re
from typing import NamedTuple, cast, get_args

import yaml

from fencekernel.model.attribution import CONFIDENCES
from fencekernel.model.errors import InputError
from fencekernel.model.finding import SEVERITIES
from fencekernel.model.session import CallKind
from fencekernel.policy.decide import Action
from fencekernel.system import yamlfile
from fencekernel.system.yamlfile import describe, did_you_mean, known_pairs, line_of

FORMAT_VERSION = 1
_SETTINGS = ("manifest", "workspace", "home", "binary", "trust", "session", "log", "rules", "suppress")
_CHECKS = ("allow", "refuse", "calls", "findings")
_FIELDS = {
    "calls": ("id", "tool", "kind", "status", "command", "path", "url"),
    "findings": ("rule", "severity", "at_least", "confidence", "tool_call", "resource"),
}
_MATCHES = ("subset", "in-order", "exact")
Pattern = dict[str, str]


class Expectation(NamedTuple):
    match: str
    have: list[Pattern]
    lack: list[Pattern]


class Case(NamedTuple):
    name: str
    file: str
    line: int
    # Paths are joined to the file's folder.
    settings: dict[str, list[str]]
    actions: list[tuple[bool, Action, str]]
    expected: dict[str, Expectation]

    def setting(self, key: str) -> str | None:
        return next(iter(self.settings.get(key, ())), None)


class _Reader:
    def __init__(self, path: str) -> None:
        self._path = path

    def _error(self, node: yaml.Node, message: str, hint: str) -> InputError:
        return InputError(message, source=self._path, line=line_of(node), hint=hint)

    def _list(self, node: yaml.Node | None) -> list[yaml.Node]:
        return [] if node is None else node.value if isinstance(node, yaml.SequenceNode) else [node]

    def _text(self, node: yaml.Node, key: str, choices: tuple[str, ...] = ()) -> str:
        if not isinstance(node, yaml.ScalarNode) or not node.value or "\0" in node.value:
            raise self._error(node, f"{key} must be text, not {describe(node)}", "write it in quotes")
        if choices and node.value not in choices:
            raise self._error(node, f"{key} cannot be {describe(node)}", did_you_mean(node.value, choices))
        return str(node.value)

    def _settings(self, found: dict[str, yaml.Node]) -> dict[str, list[str]]:
        settings = {}
        for key in (each for each in _SETTINGS if each in found):
            nodes = self._list(found[key]) if key in ("log", "rules", "suppress") else [found[key]]
            texts = [self._text(node, key, ("true", "false") if key == "trust" else ()) for node in nodes]
            is_path = key != "trust" and (key != "binary" or "/" in texts[0])
            settings[key] = [
                os.path.normpath(os.path.join(os.path.dirname(self._path), each)) if is_path else each
                for each in texts
            ]
        return settings

    def _actions(self, node: yaml.Node | None, *, allowed: bool) -> list[tuple[bool, Action, str]]:
        return [
            (allowed, cast(Action, action), self._target(target, action))
            for item in self._list(node)
            for action, targets in known_pairs(
                item, ("read", "write", "exec", "connect"), self._path, "an action"
            ).items()
            for target in self._list(targets)
        ]

    def _target(self, node: yaml.Node, action: str) -> str:
        text = self._text(node, action)
        if action == "exec" and re.match(r"[^/ ]+ ", text):
            raise self._error(node, "exec takes a program, not a command line", "leave its arguments out")
        return text

    def _patterns(self, node: yaml.Node | None, subject: str) -> list[Pattern]:
        choices = {
            "at_least": SEVERITIES,
            "severity": SEVERITIES,
            "status": ("ok", "failed", "denied", "invalid", "unfinished"),
            "kind": get_args(CallKind),
            "confidence": CONFIDENCES,
        }
        found = (
            known_pairs(item, _FIELDS[subject], self._path, f"one of the {subject}")
            for item in self._list(node)
        )
        return [
            {key: self._text(value, key, choices.get(key, ())) for key, value in each.items()}
            for each in found
        ]

    def _expectation(self, node: yaml.Node, subject: str) -> Expectation:
        found = known_pairs(node, ("match", "have", "lack"), self._path, subject)
        match = self._text(found["match"], "match", _MATCHES) if "match" in found else "subset"
        result = Expectation(match, *(self._patterns(found.get(key), subject) for key in ("have", "lack")))
        if not (result.have or result.lack or match == "exact"):
            raise self._error(
                node, f"{subject} checks nothing", "add `have:` or `lack:`, or `match: exact` for none at all"
            )
        return result

    def _case(self, node: yaml.Node, defaults: dict[str, list[str]]) -> Case:
        found = known_pairs(node, ("name", *_SETTINGS, *_CHECKS), self._path, "a case")
        if "name" not in found:
            raise self._error(node, "this case has no name", "add `name:`")
        case = Case(
            self._text(found["name"], "name"),
            self._path,
            line_of(node),
            defaults | self._settings(found),
            self._actions(found.get("allow"), allowed=True)
            + self._actions(found.get("refuse"), allowed=False),
            {subject: self._expectation(found[subject], subject) for subject in _FIELDS if subject in found},
        )
        if not (case.actions or case.expected):
            raise self._error(node, "this case checks nothing", f"add one of: {', '.join(_CHECKS)}")
        for key, is_needed in (("manifest", case.actions), ("session", case.expected)):
            if is_needed and key not in case.settings:
                raise self._error(
                    node, f"this case has no {key}", f"add `{key}:` to it, or at the top of the file"
                )
        return case

    def cases(self) -> list[Case]:
        documents = yamlfile.compose(yamlfile.read_text(self._path), self._path)
        if len(documents) != 1:
            raise InputError(
                "must be one YAML document", source=self._path, line=1, hint="list the cases under `cases:`"
            )
        version = yamlfile.pairs(documents[0], self._path, "a file of cases").get("schema")
        if version and version[1].value != str(FORMAT_VERSION):
            raise self._error(
                version[1],
                f"this fencekernel reads cases of schema {FORMAT_VERSION}",
                "correct it, or upgrade",
            )
        found = known_pairs(documents[0], ("schema", *_SETTINGS, "cases"), self._path, "a file of cases")
        if not self._list(found.get("cases")):
            raise self._error(documents[0], "has no cases", "list them under `cases:`")
        return [self._case(node, self._settings(found)) for node in self._list(found["cases"])]


def read_cases(path: str) -> list[Case]:
    return _Reader(path).cases()
