"""Correlates agents' logs with finished audit logs, as `correlate` and `test` do."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from fencekernel.agents.logs.find import find_sessions
from fencekernel.analysis.offline_session import OfflineSession
from fencekernel.analysis.session import SessionAnalysis
from fencekernel.detect.config import read_detection_config
from fencekernel.detect.context import Context
from fencekernel.model.errors import CannotSeeError, InputError, Warn
from fencekernel.model.gap import Gap
from fencekernel.model.report import Report
from fencekernel.model.sink import Sink
from fencekernel.policy.manifest import Manifest, read_manifest
from fencekernel.policy.options import ManifestOptions
from fencekernel.system.users import homes_to_search, local_home
from fencekernel.telemetry.audit.files import Progress, find_logs, tracked
from fencekernel.telemetry.audit.index import LogIndex


@dataclass(frozen=True)
class CorrelateSettings:
    """What to correlate. The fields are the arguments and options of `fencekernel correlate`."""

    session: str
    logs: Sequence[str]
    manifest: str | None
    options: ManifestOptions
    rules: Sequence[str] = ()
    suppress: Sequence[str] = ()
    pid: int | None = None
    node: str | None = None


def correlate_logs(
    settings: CorrelateSettings, sinks: Sequence[Sink], warn: Warn, progress: Progress | None = None
) -> Report:
    """Return the report on each session that the logs show. If they show none, raise CannotSeeError."""
    options, name = settings.options, settings.session
    detection = read_detection_config(settings.rules, settings.suppress, warn)
    manifest = read_manifest(settings.manifest) if settings.manifest else None
    label = manifest["name"][0].text if manifest else None
    found = find_sessions(name, [] if os.path.lexists(name) else homes_to_search(options.home, options.user))
    files = find_logs(settings.logs)
    with tracked(files, progress) as on_read:
        index = LogIndex(files, on_read, sessions=len(found.sessions))
    summaries, unseen = [], []
    with closing(index):
        for session in found.sessions:
            try:
                located = OfflineSession(session, index, pid=settings.pid, node=settings.node, label=label)
                context = _context(located, manifest, options, warn)
                analysis = SessionAnalysis(context, detection, sinks, calls=located.calls)
                summaries.append(located.analyse(analysis))
            except CannotSeeError as error:
                unseen.append((session, error))
    if not summaries:
        latest = unseen[-1][1]
        others = f" (nor can {len(unseen) - 1} other sessions be seen)" if len(unseen) > 1 else ""
        raise CannotSeeError(latest.message + others, hint=latest.hint)
    gaps = [gap for summary in summaries for gap in summary.gaps]
    gaps += [Gap("unseen-session", error.message, session=session.id) for session, error in unseen]
    gaps += [Gap("session-log", str(error)) for error in found.refusals]
    return Report.of(summaries, [*gaps, *index.gaps, *detection.gaps])


def _context(
    located: OfflineSession, manifest: Manifest | None, options: ManifestOptions, warn: Warn
) -> Context:
    session = located.session
    try:
        home = local_home(options.home, options.user) if options.names_home else located.home()
    except InputError:
        if not options.user:
            raise
        # The logs may be from a host that has this user, though ours does not.
        home = f"/home/{options.user}"
    workspace = os.path.abspath(options.workspace) if options.workspace else session.cwd or located.folder()
    policy = None
    if manifest:
        from fencekernel.policy.resolve import resolve

        policy = resolve(manifest, options.for_log(workspace, home))
        for request in policy.untrusted_requests:
            warn(str(request))
    return Context(session, workspace, home, policy)
