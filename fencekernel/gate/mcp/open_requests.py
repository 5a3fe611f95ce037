"""Follows the client's requests to an MCP server, and ends each call's record when its work is over."""

import json
from typing import Any

from fencekernel.evidence.writer import SharedRecording
from fencekernel.gate.call_records import ended
from fencekernel.model.errors import FencekernelError, Warn
from fencekernel.model.json_values import JsonObject, mapping

_FINAL = ("completed", "failed", "cancelled")


class OpenRequests:
    """The requests that have no answer yet, and the calls that go on as tasks. It is not thread-safe."""

    def __init__(self, recording: SharedRecording, warn: Warn) -> None:
        self._recording, self._warn = recording, warn
        # Each by its id as JSON.
        self.unanswered: dict[str, JsonObject] = {}
        self._calls: dict[str, JsonObject] = {}
        self._tasks: dict[str, JsonObject] = {}

    def begin_call(self, identifier: Any, record: JsonObject) -> None:
        self._calls[json.dumps(identifier)] = record

    def sent(self, message: JsonObject) -> None:
        """Note a message that goes to the server."""
        method, params = message.get("method"), mapping(message.get("params"))
        if method == "notifications/cancelled":
            self.answered({"id": params.get("requestId"), "error": {}})
        # A subscription is answered only when it ends.
        elif "id" in message and method not in (None, "subscriptions/listen"):
            self.unanswered[json.dumps(message["id"])] = {"method": method, "taskId": params.get("taskId")}

    def answered(self, message: JsonObject) -> None:
        key, result = json.dumps(message.get("id")), mapping(message.get("result"))
        asked, record = self.unanswered.pop(key, {}), self._calls.pop(key, None)
        has_failed = "error" in message or result.get("isError") is True
        # Before 2026-07-28, the task is a member of the result.
        task = mapping(result.get("task")) or result
        if record and "taskId" in task:
            self._tasks[json.dumps(task["taskId"])] = record
        else:
            self._end(record, has_failed=has_failed)
        is_cancelled = asked.get("method") == "tasks/cancel" and "error" not in message
        if is_cancelled or asked.get("method") == "tasks/result":
            self._end(
                self._tasks.pop(json.dumps(asked["taskId"]), None), has_failed=has_failed or is_cancelled
            )
        self.task_changed(task)

    def task_changed(self, task: JsonObject) -> None:
        if task.get("status") in _FINAL:
            has_failed = task["status"] != "completed" or mapping(task.get("result")).get("isError") is True
            self._end(self._tasks.pop(json.dumps(task.get("taskId")), None), has_failed=has_failed)

    def _end(self, record: JsonObject | None, *, has_failed: bool) -> None:
        try:
            if record:
                self._recording.append(ended(record, has_failed=has_failed))
        except FencekernelError as error:
            self._warn(str(error))
