"""Builds the records that the hook, the MCP proxy and `Guard` keep of a tool call."""

import time

from fencekernel.gate.checker import Verdict
from fencekernel.model.clock import rfc3339
from fencekernel.model.json_values import JsonObject, present
from fencekernel.text.masking import masked_json


def call_record(
    call_id: str, members: JsonObject, verdict: Verdict, *, is_refused: bool, is_observed: bool = False
) -> JsonObject:
    now = rfc3339(time.time())
    record: JsonObject = {"type": "call", "id": call_id, "start": now, "status": "unfinished"}
    record |= masked_json(members) | present({"decision": verdict.answer, "reason": verdict.reason})
    if is_refused:
        record.update(status="denied", end=now)
    if is_observed:
        record["observed"] = True
    return record


def ended(record: JsonObject, *, has_failed: bool) -> JsonObject:
    kept = {key: value for key, value in record.items() if key not in ("seq", "prev", "hash")}
    return kept | {"end": rfc3339(time.time()), "status": "failed" if has_failed else "ok"}
