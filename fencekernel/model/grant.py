"""A grant: one more file, program or host that a run or an installed profile may use for a while."""

from typing import NamedTuple

from fencekernel.model.clock import rfc3339
from fencekernel.model.json_values import JsonObject, present

DEFAULT_TTL_SECONDS = 7200


class Grant(NamedTuple):
    """What was granted, by whom, why and for how long. It is stored as its `_asdict()`."""

    id: str
    action: str
    target: str
    reason: str
    by: str
    given: float
    # None means until the run ends.
    expires: float | None
    # It ends at its first use.
    once: bool = False
    # It was given with --trust, so it may open a protected file or a private address.
    trusted: bool = False
    by_root: bool = False
    # "active", or how it ended: "expired", "revoked", "used" or "dropped".
    status: str = "active"

    @property
    def is_active(self) -> bool:
        return self.status == "active"

    def to_dict(self) -> JsonObject:
        members = self._asdict() | {"given": rfc3339(self.given)}
        del members["by_root"]
        return present(members) | {"expires": self.expires and rfc3339(self.expires)}
