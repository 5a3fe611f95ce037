"""The rules and suppressions by which sessions are judged."""

from dataclasses import dataclass

from fencekernel.detect.sigma.load import RuleSet
from fencekernel.detect.suppress import Suppression
from fencekernel.model.finding import Finding
from fencekernel.model.gap import Gap


@dataclass
class DetectionConfig:
    rules: RuleSet
    suppressions: list[Suppression]
    gaps: list[Gap]

    def suppress(self, finding: Finding) -> bool:
        finding.suppressed = next((each.reason for each in self.suppressions if each.covers(finding)), None)
        return finding.suppressed is not None
