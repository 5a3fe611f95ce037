"""Reads the YAML cases of `fencekernel test`. docs/testing.md defines them."""

import os
import re
from typing import NamedTuple, cast, get_args

import yaml

from fencekernel.model.attribution import CONFIDENCES
from fencekernel.model.finding import SEVERITIES
from fencekernel.model.session import CallKind, CallStatus
from fencekernel.policy.decide import Action
from fencekernel.system.yamlfile import YamlFile, items_of, line_of

FORMAT_VERSION = 1
_SETTINGS = ("manifest", "workspace", "home", "binary", "trust", "session", "log", "rules", "suppress")
_CHECKS = ("allow", "refuse", "calls", "findings")
_FIELDS = {
    "calls": ("id", "tool", "kind", "status", "command", "path", "url"),
    "findings": ("rule", "severity", "at_least", "confidence", "tool_call", "resource"),
}
_CHOICES: dict[str, tuple[str, ...]] = {
    "trust": ("true", "false"),
    "at_least": SEVERITIES,
    "severity": SEVERITIES,
    "status": get_args(CallStatus),
    "kind": get_args(CallKind),
    "confidence": CONFIDENCES,
}
_MATCHES = ("subset", "in-order", "exact")
Pattern = dict[str, str]


class Expectation(NamedTuple):
    """The patterns that a session's calls or findings must match (`have`) and must not (`lack`)."""

    match: str
    have: list[Pattern]
    lack: list[Pattern]


class Case(NamedTuple):
    """One test case. Its paths are already joined to the folder of its file."""

    name: str
    file: str
    line: int
    settings: dict[str, list[str]]
    # Whether it must be allowed, the action, and its target.
    actions: list[tuple[bool, Action, str]]
    # By subject: "calls" or "findings".
    expected: dict[str, Expectation]

    def setting(self, key: str) -> str | None:
        return next(iter(self.settings.get(key, ())), None)


def read_cases(path: str) -> list[Case]:
    file = YamlFile(path)
    root = file.root(FORMAT_VERSION, "cases")
    found = file.mapping(root, ("schema", *_SETTINGS, "cases"), "a file of cases")
    if not (nodes := items_of(found.get("cases"))):
        raise file.error(root, "has no cases", "list them under `cases:`")
    defaults = _settings(file, found)
    return [_case(file, node, defaults) for node in nodes]


def _case(file: YamlFile, node: yaml.Node, defaults: dict[str, list[str]]) -> Case:
    found = file.mapping(node, ("name", *_SETTINGS, *_CHECKS), "a case")
    if "name" not in found:
        raise file.error(node, "this case has no name", "add `name:`")
    name, settings = file.text(found["name"], "name"), defaults | _settings(file, found)
    actions = [
        (key == "allow", cast(Action, action), _target(file, target, action))
        for key in ("allow", "refuse")
        for item in items_of(found.get(key))
        for action, targets in file.mapping(item, get_args(Action), "an action").items()
        for target in items_of(targets)
    ]
    expected = {key: _expectation(file, found[key], key) for key in _FIELDS if key in found}
    if not (actions or expected):
        raise file.error(node, "this case checks nothing", f"add one of: {', '.join(_CHECKS)}")
    for key, is_needed in (("manifest", actions), ("session", expected)):
        if is_needed and key not in settings:
            hint = f"add `{key}:` to it, or at the top of the file"
            raise file.error(node, f"this case has no {key}", hint)
    return Case(name, file.source, line_of(node), settings, actions, expected)


def _settings(file: YamlFile, found: dict[str, yaml.Node]) -> dict[str, list[str]]:
    settings = {}
    for key in filter(found.__contains__, _SETTINGS):
        nodes = items_of(found[key]) if key in ("log", "rules", "suppress") else [found[key]]
        texts = [file.text(node, key, _CHOICES.get(key, ())) for node in nodes]
        if key != "trust" and (key != "binary" or "/" in texts[0]):
            texts = [os.path.normpath(os.path.join(os.path.dirname(file.source), path)) for path in texts]
        settings[key] = texts
    return settings


def _target(file: YamlFile, node: yaml.Node, action: str) -> str:
    text = file.text(node, action)
    if action == "exec" and re.match(r"[^/ ]+ ", text):
        raise file.error(node, "exec takes a program, not a command line", "leave its arguments out")
    return text


def _expectation(file: YamlFile, node: yaml.Node, subject: str) -> Expectation:
    def pattern(item: yaml.Node) -> Pattern:
        fields = file.mapping(item, _FIELDS[subject], f"one of the {subject}")
        return {key: file.text(value, key, _CHOICES.get(key, ())) for key, value in fields.items()}

    found = file.mapping(node, ("match", "have", "lack"), subject)
    match = file.text(found["match"], "match", _MATCHES) if "match" in found else "subset"
    have, lack = (list(map(pattern, items_of(found.get(key)))) for key in ("have", "lack"))
    if not (have or lack or match == "exact"):
        hint = "add `have:` or `lack:`, or `match: exact` for none at all"
        raise file.error(node, f"{subject} checks nothing", hint)
    return Expectation(match, have, lack)
