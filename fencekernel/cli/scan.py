"""`fencekernel scan`: reports on every agent in a finished audit log."""

import click

from fencekernel.analysis.offline import CorrelateSettings
from fencekernel.cli.options import detection_options, manifest_options, no_mask_option, syslog_tag_option
from fencekernel.cli.output import ProgressLine, exit_with, say, warn
from fencekernel.cli.recording import RecordOptions, record_options
from fencekernel.cli.recordings import tell_altered_logs
from fencekernel.cli.reporting import Reporter, report_options
from fencekernel.investigate.scan import Scan, scan_logs
from fencekernel.model.finding import Severity
from fencekernel.policy.options import ManifestOptions


@click.command()
@click.argument("logs", metavar="LOG...", nargs=-1, required=True)
@click.option(
    "--session", "given", metavar="PATH", multiple=True, help="An agent's log, or a folder of them."
)
@click.option(
    "--profile", metavar="NAME", multiple=True, help="Count what runs under this profile as an agent."
)
@click.option("--manifest", metavar="FILE", help="Also report what this manifest forbids.")
@manifest_options
@click.option("--node", metavar="HOST", help="Only this host, in a log of several.")
@syslog_tag_option
@detection_options
@record_options
@report_options
@no_mask_option
def scan(
    logs: tuple[str, ...],
    given: tuple[str, ...],
    profile: tuple[str, ...],
    manifest: str | None,
    options: ManifestOptions,
    node: str | None,
    syslog_tags: tuple[str, ...],
    rules: tuple[str, ...],
    suppress: tuple[str, ...],
    recording: RecordOptions,
    reporter: Reporter,
    fail_on: Severity | None,
) -> None:
    """Find every agent in an audit log, and report on each.

    An agent is paired with its own log if that is on this host, or given with --session. The others are
    judged without one. A log that was written, and is now missing or shorter, is listed as a gap.

    \b
    Example:
      fencekernel scan samples/theft/audit.log.gz
    """
    altered = tell_altered_logs(given)
    settings = CorrelateSettings(
        "", logs, manifest, options, rules, suppress, node=node, syslog_tags=syslog_tags
    )
    with recording.sinks("scan") as recorders:
        scanner = Scan(settings, given, profile, [reporter, *recorders], warn)
        report = scan_logs(scanner, ProgressLine())
    if not report.sessions:
        say("no agent was found. For one that we do not know, pass its log with --session, or its --profile")
    reporter.print(report, altered=altered)
    exit_with(bool(altered) or report.reaches(fail_on) or recording.has_failed)
