"""Loads Sigma rules: ours, and those in the user's folders."""

import operator
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fencekernel.detect.fields.table import FIELDS
from fencekernel.detect.severity import FACTORS
from fencekernel.detect.sigma.impossible import impossible_values
from fencekernel.detect.sigma.logsource import compile_rule
from fencekernel.detect.sigma.values import COMPARISONS, Predicate, UnsupportedError, as_list
from fencekernel.model.clock import SECONDS_PER_UNIT
from fencekernel.model.errors import InputError
from fencekernel.model.finding import SEVERITIES, Severity
from fencekernel.system import data
from fencekernel.system.yamlfile import YamlFile, line_of

_CORRELATIONS = ("event_count", "value_count", "temporal", "temporal_ordered")
LIMIT_TESTS = {**COMPARISONS, "eq": operator.eq, "neq": operator.ne}


class Correlation(NamedTuple):
    """The `correlation` section of a Sigma rule."""

    kind: str
    rules: list[str]
    group_by: list[str]
    seconds: int
    limits: dict[str, float]
    counted_field: str | None
    generate: bool


@dataclass(eq=False)
class Rule:
    """A loaded rule. A Sigma rule has either a predicate or a correlation."""

    name: str
    id: str | None
    title: str
    description: str
    level: Severity
    author: str | None
    tags: list[str]
    source: str
    line: int
    factors: list[str]
    # "process" or "program": a finding names the program, and not each thing that it touched.
    # "call": only the first resource under a tool call gets a finding.
    about: str = ""
    is_built_in: bool = False
    categories: frozenset[str] = frozenset()
    predicate: Predicate | None = None
    correlation: Correlation | None = None
    # For a correlation, the rules that it combines.
    parts: list["Rule"] = field(default_factory=list)
    # False for a rule that is only a part of a correlation, or is kept for users' correlations.
    alerts: bool = True


class Unsupported(NamedTuple):
    """A rule that cannot be evaluated, and the reason."""

    title: str
    source: str
    line: int
    reason: str

    @property
    def message(self) -> str:
        return f"the rule {self.title!r} is not evaluated: {self.reason}"


@dataclass
class RuleSet:
    """The result of loading rule files."""

    rules: list[Rule] = field(default_factory=list)
    unsupported: list[Unsupported] = field(default_factory=list)
    errors: list[InputError] = field(default_factory=list)
    # A message, with its file and line, for each value that can never match.
    mistakes: list[str] = field(default_factory=list)


def rule_files(name: str) -> list[str]:
    if not os.path.isdir(name):
        return [name]
    paths = sorted(os.path.join(folder, file) for folder, _, files in os.walk(name) for file in files)
    if not (paths := [path for path in paths if path.endswith((".yml", ".yaml")) and os.path.isfile(path)]):
        raise InputError("this folder has no .yml file", source=name, hint="name a folder of Sigma rules")
    return paths


def load_rules(folders: Sequence[str] = ()) -> RuleSet:
    loaded = RuleSet()
    built_in = os.fspath(data.folder("rules") / "detections")
    paths = [path for folder in (built_in, *folders) for path in rule_files(folder)]
    for path in {os.path.realpath(path): path for path in paths}.values():
        try:
            for line, document in _documents(path):
                _add(loaded, document, path, line)
        except InputError as error:
            loaded.errors.append(error)
    _link(loaded)
    return loaded


def _documents(path: str) -> Iterator[tuple[int, dict[Any, Any]]]:
    file = YamlFile(path)
    if not file.documents:
        raise InputError("is empty", source=path, hint="remove it, or write a rule in it")
    for node in file.documents:
        document = file.construct(node)
        if not isinstance(document, dict) or not (document.get("title") or document.get("action")):
            hint = "a Sigma rule has a title, a logsource and a detection"
            raise file.error(node, "is not a Sigma rule", hint)
        yield line_of(node), document


def _words(value: Any) -> list[str]:
    return [str(word) for word in as_list(value or [])]


def _add(loaded: RuleSet, document: dict[Any, Any], path: str, line: int) -> None:
    title, rule_id = str(document.get("title")), str(document["id"]) if document.get("id") else None
    level = str(document.get("level", "medium")).replace("informational", "info")
    name = str(document.get("name") or rule_id or re.sub(r"\W+", "-", title.lower()).strip("-"))
    try:
        if level not in SEVERITIES:
            raise UnsupportedError("its level must be informational, low, medium, high or critical")
        for other in loaded.rules:
            if name == other.name or (rule_id and rule_id == other.id):
                where = f"{other.source}:{other.line}"
                raise UnsupportedError(f"its name or id is already that of the rule at {where}")
        if unknown := set(_words(document.get("factors"))) - FACTORS.keys():
            raise UnsupportedError(f"there is no factor {min(unknown)!r}")
        rule = Rule(
            name,
            rule_id,
            title,
            " ".join(str(document.get("description") or "").split()),
            level,
            ", ".join(_words(document.get("author"))) or None,
            _words(document.get("tags")),
            path,
            line,
            _words(document.get("factors")),
            document["about"] if document.get("about") in ("process", "call") else "",
            path.startswith(os.fspath(data.folder("rules"))),
        )
        rule.alerts = not (rule.is_built_in and name.startswith("step-"))
        if "filter" in document or "action" in document:
            raise UnsupportedError("Sigma filters and rule collections are not supported; use --suppress")
        if "correlation" in document:
            generate = document.get("generate") is True
            rule.correlation = _correlation(document["correlation"], generate=generate)
        else:
            compiled = compile_rule(document.get("logsource"), document.get("detection"))
            rule.predicate, rule.categories = compiled.predicate, compiled.categories
            rule.factors, rule.about = [*rule.factors, *compiled.factors], rule.about or compiled.about
    except UnsupportedError as error:
        loaded.unsupported.append(Unsupported(title, path, line, str(error)))
    else:
        loaded.rules.append(rule)
        loaded.mistakes += (f"{path}:{line}: {text}" for text in impossible_values(document.get("detection")))


def _correlation(body: Any, *, generate: bool) -> Correlation:
    if not isinstance(body, dict) or body.get("type") not in _CORRELATIONS:
        raise UnsupportedError(f"a correlation's type must be one of {', '.join(_CORRELATIONS)}")
    if body.get("aliases"):
        raise UnsupportedError("aliases are not supported; a field has one name here")
    span = re.fullmatch(r"(\d{1,9})([smhd])", str(body.get("timespan")))
    if span is None or not body.get("rules"):
        raise UnsupportedError("a correlation needs `rules`, and a `timespan` like 30s, 5m, 1h or 1d")
    condition = dict(body["condition"]) if isinstance(body.get("condition"), dict) else {}
    counted = condition.pop("field", None)
    is_valid = condition and all(
        key in LIMIT_TESTS and isinstance(limit, int | float) for key, limit in condition.items()
    )
    kind = body["type"]
    if kind.endswith("_count") and not (is_valid and bool(counted) == (kind == "value_count")):
        raise UnsupportedError("a count needs a `condition` like {gte: 10}, and value_count a `field` in it")
    if kind.startswith("temporal") and body.get("condition"):
        raise UnsupportedError("a temporal correlation with a condition is not supported")
    group_by = _words(body.get("group-by"))
    if unknown := [name for name in group_by + _words(counted) if name not in FIELDS]:
        raise UnsupportedError(f"events have no field {unknown[0]!r}")
    seconds, generate = int(span[1]) * SECONDS_PER_UNIT[span[2]], generate or body.get("generate") is True
    counted_field = next(iter(_words(counted)), None)
    return Correlation(kind, _words(body["rules"]), group_by, seconds, condition, counted_field, generate)


def _link(loaded: RuleSet) -> None:
    """Connect each correlation to its parts, which then raise no findings unless it says `generate`."""
    known = {key: rule for rule in loaded.rules if rule.predicate for key in (rule.name, rule.id)}
    generating: set[Rule] = set()
    for rule, correlation in [(rule, rule.correlation) for rule in loaded.rules if rule.correlation]:
        if missing := [name for name in correlation.rules if name not in known]:
            reason = f"it refers to {missing[0][:60]!r}, which is not a supported detection rule"
            loaded.unsupported.append(Unsupported(rule.title, rule.source, rule.line, reason))
            loaded.rules.remove(rule)
            continue
        rule.parts = [known[name] for name in correlation.rules]
        for part in rule.parts:
            # A user's correlation may build on our rules without silencing them.
            is_borrowed = part.is_built_in and not rule.is_built_in
            if correlation.generate:
                generating.add(part)
            part.alerts = part in generating or (is_borrowed and part.alerts)


def built_in_rule(name: str, level: Severity, title: str, description: str, tags: str) -> Rule:
    """Return a rule whose findings our own code makes, since Sigma cannot express it."""
    return Rule(
        name,
        None,
        title,
        description,
        level,
        "fencekernel",
        tags.split(),
        "(built in)",
        1,
        [],
        is_built_in=True,
    )
