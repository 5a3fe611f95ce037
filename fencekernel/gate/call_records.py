"""Builds the records that the hook, the MCP proxy and `Guard` keep of a tool call."""

import time

from fencekernel.gate.checker import Verdict
from fencekernel.model.clock import rfc3339
from fencekernel.model.json_values import JsonObject
from fencekernel.text.masking import masked_json


def call_record(
    identifier: str, members: JsonObject, verdict: Verdict, *, is_refused: bool, is_observed: bool
) -> JsonObject:
    now = rfc3339(time.time())
    record = {
        "type": "call",
        "id": identifier,
        "start": now,
        "status": "denied" if is_refused else "unfinished",
    }
    more = {
        "decision": verdict.answer,
        "reason": verdict.reason,
        "end": is_refused and now,
        "observed": is_observed,
    }
    return record | dict(masked_json(members)) | {key: each for key, each in more.items() if each}


def ended(record: JsonObject, *, has_failed: bool) -> JsonObject:
    kept = {key: each for key, each in record.items() if key not in ("seq", "prev", "hash")}
    return kept | {"end": rfc3339(time.time()), "status": "failed" if has_failed else "ok"}
