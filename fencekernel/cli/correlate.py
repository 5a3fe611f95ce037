"""`fencekernel correlate`"""

import os
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import click

from fencekernel.agents.logs.find import find_sessions
from fencekernel.analysis.offline_session import OfflineSession
from fencekernel.cli.options import find_user, judging_options, manifest_options
from fencekernel.cli.output import progress, warn
from fencekernel.cli.reporting import Reporter, exit_at_findings, report_options
from fencekernel.cli.rules import read_judging
from fencekernel.cli.sessions import homes_to_search
from fencekernel.detect.config import DetectionConfig
from fencekernel.detect.context import Context
from fencekernel.detect.detector import Detector
from fencekernel.model.errors import CannotSeeError, InputError
from fencekernel.model.gap import Gap
from fencekernel.model.report import AgentProcess, Report, SessionSummary
from fencekernel.policy.manifest import Manifest, read_manifest
from fencekernel.telemetry.audit.files import find_logs
from fencekernel.telemetry.audit.index import LogIndex


@click.command()
@click.argument("session")
@click.argument("logs", metavar="LOG...", nargs=-1, required=True)
@click.option(
    "--manifest", "manifest_path", metavar="FILE", help="Also report what this manifest does not allow."
)
@manifest_options
@click.option("--pid", type=click.IntRange(1), help="The agent's process, if it should not be worked out.")
@click.option("--node", metavar="HOST", help="The agent's host, in a log of several.")
@judging_options
@report_options
@click.option("--no-mask", is_flag=True, help="Show tokens and passwords.")
def correlate(session: str, logs: tuple[str, ...], manifest_path: str | None, **options: Any) -> None:
    """Report what an agent's processes did that its own log does not explain.

    SESSION is the agent's log, a folder of them, or a session id. LOG is as for `events`. The exit status
    is 3 if the audit log does not show the session.

    \b
    Example:
      fencekernel correlate samples/theft/claude.jsonl samples/theft/audit.log.gz
    """
    reporter = Reporter(
        options["form"],
        masked=not options["no_mask"],
        timeline=options["timeline"],
        everything=options["everything"],
    )
    report = report_for(session, logs, manifest_path, options, reporter)
    reporter.finish(report)
    exit_at_findings(report, options["fail_on"])


def report_for(
    session: str, logs: Sequence[str], manifest_path: str | None, options: dict[str, Any], reporter: Reporter
) -> Report:
    judging = read_judging(options)
    manifest = read_manifest(manifest_path) if manifest_path else None
    found = find_sessions(
        session, [] if os.path.lexists(session) else homes_to_search(options["home"], options["user"])
    )
    files = find_logs(logs)
    report, unseen = Report(), []
    with progress(files) as advance:
        store = LogIndex(files, advance)
    with closing(store):
        for each in found.sessions:
            try:
                label = manifest["name"][0].text if manifest else None
                incident = OfflineSession(each, store, pid=options["pid"], node=options["node"], label=label)
                _correlate(incident, _context(incident, manifest, options), judging, reporter, report)
            except CannotSeeError as error:
                unseen.append((each, error))
    if not report.sessions:
        latest = unseen[-1][1]
        others = f" (nor can {len(unseen) - 1} other sessions be seen)" if len(unseen) > 1 else ""
        raise CannotSeeError(latest.message + others, hint=latest.hint)
    report.gaps += [Gap("unseen-session", why.message, session=each.id) for each, why in unseen]
    report.gaps += (
        [Gap("session-log", str(refusal)) for refusal in found.refusals] + store.gaps + judging.gaps
    )
    report.sort()
    return report


def _home(incident: OfflineSession, options: dict[str, Any]) -> str | None:
    if options["home"]:
        return os.path.abspath(str(options["home"]))
    if not options["user"]:
        return incident.home()
    try:
        return find_user(options["user"]).pw_dir
    except InputError:
        return f"/home/{options['user']}"


def _context(incident: OfflineSession, manifest: Manifest | None, options: dict[str, Any]) -> Context:
    session, home = incident.session, _home(incident, options)
    workspace = (
        os.path.abspath(options["workspace"]) if options["workspace"] else session.cwd or incident.folder()
    )
    incident.attributor.home = home
    if manifest is None:
        return Context(session, workspace, home, None)
    from fencekernel.policy.resolve import ResolveOptions, resolve

    # With no home in the log, no event is under one either.
    setting = ResolveOptions(
        workspace or os.getcwd(), home or "/nonexistent", options["binary"], options["trust"], local=False
    )
    policy = resolve(manifest, setting)
    for warning in policy.warnings:
        if "--trust" in warning:
            warn(warning)
    return Context(session, workspace, home, policy)


def _correlate(
    incident: OfflineSession, context: Context, judging: DetectionConfig, reporter: Reporter, report: Report
) -> None:
    detector = Detector(judging.rules, context)
    processes = [
        AgentProcess(
            anchor.pid, anchor.exe, anchor.event.node, anchor.location.confidence, anchor.location.evidence
        )
        for anchor in incident.anchors
    ]
    summary = SessionSummary(incident.session, processes, context.home, incident.coverage.confidences)
    for attributed in incident.events():
        summary.events_by_call[attributed.call.id if attributed.call else None] += 1
        reporter.add(attributed)
        detector.feed(attributed)
    detector.finish(incident.coverage.untraced(incident.attributor.shells))
    for finding in detector.findings.values():
        (report.suppressed if judging.suppress(finding) else report.findings).append(finding)
    report.sessions.append(summary)
    report.gaps += incident.gaps()
