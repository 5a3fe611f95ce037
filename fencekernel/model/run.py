"""What is recorded of a run besides its events: who started it, under what, and how its policy changed."""

from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from fencekernel.model.clock import rfc3339
from fencekernel.model.grant import Grant
from fencekernel.model.json_values import JsonObject, present


@dataclass
class RunRecord:
    """One run, as its supervisor announces it."""

    id: str
    # The name of its profile. A later run of the same user may have it again.
    label: str
    user: str
    uid: int
    # The manifest's name, its file, and the SHA-256 of its text with that of its bases.
    name: str
    manifest: str
    manifest_digest: str
    workspace: str
    # With secrets masked.
    command: str
    started: float
    # The addresses at which the proxy listens inside the run.
    listeners: list[str] = field(default_factory=list)
    ended: float | None = None
    exit_status: int | None = None

    def to_dict(self) -> JsonObject:
        times = {"started": rfc3339(self.started), "ended": self.ended and rfc3339(self.ended)}
        return present(asdict(self) | times | {"listeners": None})


class PolicyChange(NamedTuple):
    """A grant was given or has ended. `policy` is the digest of the policy in force from then on."""

    time: float
    label: str
    run: str | None
    grant: Grant
    policy: str

    def to_dict(self) -> JsonObject:
        members = self._asdict() | {"time": rfc3339(self.time), "grant": self.grant.to_dict()}
        return present(members)
