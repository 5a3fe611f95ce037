"""Completes a run's kernel events with what its launcher refused and what its proxy was asked."""

from collections.abc import Callable, Iterator

from fencekernel.model.event import Event
from fencekernel.model.json_values import JsonObject
from fencekernel.model.run import RunRecord
from fencekernel.policy.history import PolicyHistory, change_in
from fencekernel.sandbox.launcher_events import LauncherEvents
from fencekernel.sandbox.proxy_events import ProxyEvents, ProxyRequest
from fencekernel.text.display import shorten

_TEXTS = ("label", "user", "name", "manifest", "manifest_digest", "workspace", "command")
# A notice's value is cut at 800 bytes.
_MAX_LISTENERS = 30


def start_notice(run: RunRecord, policy: str) -> JsonObject:
    """Return the notice of a run's start. The last listener is the proxy's own."""
    notice = {"kind": "start", "run": run.id, "owner": run.uid, "started": run.started, "policy": policy}
    listeners = ",".join(run.listeners[-_MAX_LISTENERS:]) or None
    return notice | {key: shorten(getattr(run, key), 400) for key in _TEXTS} | {"listeners": listeners}


def run_in(notice: JsonObject) -> RunRecord:
    texts: JsonObject = {key: notice.get(key) or "" for key in _TEXTS}
    listeners = (notice.get("listeners") or "").split(",")
    return RunRecord(
        notice["run"], uid=notice["owner"], started=notice["started"], listeners=listeners, **texts
    )


class RunEvents:
    """Takes a run's events and notices in order, and yields the events to analyse. It fills in `history`."""

    def __init__(self, history: PolicyHistory, on_host: Callable[[int], bool] | None = None) -> None:
        self.history, self._refusals = history, LauncherEvents(on_host=on_host)
        self._proxy = ProxyEvents(set(history.run.listeners if history.run else ()))

    def take(self, event: Event) -> Iterator[Event]:
        notice, run = event.notice, self.history.run
        if notice is None:
            if not self._proxy.replaces(event):
                yield from self._refusals.mark(event)
        elif notice["kind"] == "request":
            wanted, address, why = map(notice.get, ("wanted", "address", "why"))
            request = ProxyRequest(
                notice["asked"], notice.get("client"), notice["outcome"], wanted, address, why
            )
            # It may have waited for its grant, and the policy from before that would call it forbidden.
            given = (change.time for change in self.history.changes if change.grant.id == notice["grant"])
            allowed_at = next(given, None) if "grant" in notice else None
            self._proxy.add(request._replace(kind=notice.get("refusal", "protocol"), allowed_at=allowed_at))
        elif notice["kind"] == "grant":
            self.history.changes.append(change_in(notice, event.time))
        elif notice["kind"] == "end" and run:
            run.ended, run.exit_status = event.time, notice.get("exit_status")

    def requests(self) -> Iterator[Event]:
        """Yield an event for each request to the proxy that can be tied to its process by now."""
        return self._proxy.events()

    def rest(self) -> Iterator[Event]:
        yield from self._refusals.rest()
        yield from self._proxy.events(final=True)
