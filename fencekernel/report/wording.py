"""Phrases that every format shares."""

from fencekernel.model.clock import rfc3339
from fencekernel.model.gap import Gap


def describe_gap(gap: Gap) -> str:
    where = gap.source or gap.node
    if where and gap.line:
        where += f":{gap.line}"
    details = [f"{gap.count:,}"] if gap.count > 1 else []
    if gap.time is not None:
        details.append(f"{'first ' if gap.count > 1 else ''}at {rfc3339(gap.time)}")
    text = f"{where}: {gap.message}" if where else gap.message
    return f"{text} ({', '.join(details)})" if details else text
