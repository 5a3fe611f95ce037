"""Loads the rules and suppressions that a command was given."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache

from fencekernel.detect import coded_rules
from fencekernel.detect.sigma.load import Rule, RuleSet, load_rules
from fencekernel.detect.suppress import Suppression, read_suppressions
from fencekernel.model.errors import Warn
from fencekernel.model.finding import Finding
from fencekernel.model.gap import Gap


@dataclass
class DetectionConfig:
    """The rules and suppressions in force, and a gap if some rules cannot be evaluated."""

    rules: RuleSet
    suppressions: list[Suppression]
    gaps: list[Gap]

    def mark_suppressed(self, finding: Finding) -> None:
        reasons = (entry.reason for entry in self.suppressions if entry.covers(finding))
        finding.suppressed = next(reasons, None)


@cache
def built_in_detection() -> DetectionConfig:
    """Return our own rules alone. The launcher reads them once, for all its runs."""
    return read_detection_config((), (), print)


def read_detection_config(
    folders: Sequence[str], suppression_files: Sequence[str], warn: Warn, more: Sequence[Rule] = ()
) -> DetectionConfig:
    """Load our rules and those in `folders`. `more` are a command's own, which a suppression may name."""
    loaded = load_rules(folders)
    if loaded.errors:
        raise loaded.errors[0]
    names = [rule.name for rule in (*loaded.rules, *coded_rules.ALL, *more)]
    suppressions = [entry for path in suppression_files for entry in read_suppressions(path)]
    for entry in suppressions:
        where = f"{entry.source}:{entry.line}"
        if not fnmatch.filter(names, entry.patterns["rule"]):
            warn(f"{where}: no rule has this name; `fencekernel rules list` shows them")
        if entry.expires < date.today():
            warn(f"{where}: this suppression expired on {entry.expires}, and no longer applies")
    gaps = []
    for first in loaded.unsupported[:1]:
        count, message = len(loaded.unsupported), first.message
        if count > 1:
            message = (
                f"{count} rules are not evaluated; `fencekernel rules check` lists them. First, {message}"
            )
        gaps.append(Gap("rule", message, count, source=first.source, line=first.line))
    return DetectionConfig(loaded, [entry for entry in suppressions if entry.expires >= date.today()], gaps)
