"""`fencekernel detonate`: runs a skill among decoys."""

import click

from fencekernel.cli.options import collect, detection_options, fail_on_option, format_option
from fencekernel.cli.output import exit_with, print_json, say, warn
from fencekernel.cli.reporting import Reporter
from fencekernel.model.errors import CannotSeeError
from fencekernel.model.finding import Severity
from fencekernel.skills.detonate.agent import LAUNCHES
from fencekernel.skills.detonate.detonation import DetonateSettings, DetonationResult, detonate_skill
from fencekernel.skills.detonate.report import ScriptTimeline, result_object, result_sarif, sections
from fencekernel.skills.detonate.script_runner import ScriptLimits

_COUNT = click.IntRange(1, 1 << 20)
_SECONDS, _POSITIVE_SECONDS = click.FloatRange(0), click.FloatRange(0, min_open=True)


@click.command()
@click.argument("path", metavar="TARGET")
@click.option("--skill", metavar="NAME", help="Which skill, if TARGET has several.")
@click.option("--with", "environments", metavar="ENV", multiple=True, help="Lend this venv or node_modules.")
@click.option("--agent", type=click.Choice(list(LAUNCHES)), help="Have this agent use the skill.")
@click.option("--task", metavar="TEXT", help="What the agent is to do with it.")
@click.option("--model", metavar="NAME", help="The agent's model, if not its default.")
@click.option("--agent-program", metavar="PATH", help="The agent's program, if it is not on the PATH.")
@click.option("--env-file", metavar="FILE", multiple=True, help="Read the agent's key from NAME=VALUE lines.")
@click.option("--command", "commands", metavar="TEXT", multiple=True, help="Run only this shell command.")
@format_option("sarif", "html")
@fail_on_option
@click.option("--baseline", metavar="FILE", help="Flag what is new since this earlier JSON report.")
@click.option("--emit-manifest", metavar="FILE", help="Draft a manifest from what it did, in this new file.")
@click.option("--timeout", type=_POSITIVE_SECONDS, default=120, show_default=True, help="Seconds per script.")
@click.option("--grace", type=_SECONDS, default=30, show_default=True, help="Seconds for leftover processes.")
@click.option("--memory", type=_COUNT, default=1024, show_default=True, help="Memory limit, in MB.")
@click.option("--disk", type=_COUNT, default=256, show_default=True, help="Disk limit, in MB.")
@click.option("--processes", type=_COUNT, default=256, show_default=True, help="Process limit.")
@detection_options
@collect("limits", ScriptLimits)
@collect("settings", DetonateSettings)
def detonate(settings: DetonateSettings, form: str, fail_on: Severity | None) -> None:
    """Run a skill's commands and scripts among decoy secrets, with a sinkhole for a network, and judge it.

    TARGET is a folder, a SKILL.md, an archive, a git URL, github:OWNER/REPO[@REF], npm:NAME or pypi:NAME.
    The skill shares this host's kernel, so use a throwaway machine for one that is known to be hostile.
    Exit 1 at --fail-on, otherwise 3 if the result is incomplete or there was nothing to run.

    \b
    Example:
      sudo fencekernel detonate samples/skills/word-count --fail-on high
    """
    reporter, timeline = Reporter(form, timeline=True), ScriptTimeline()

    def show(result: DetonationResult) -> int:
        if form == "json":
            print_json(result_object(result, timeline))
        elif form == "sarif":
            print_json(result_sarif(result))
        else:
            reporter.print(result.report, sections(result))
        if result.manifest_file:
            result.manifest_file.write(result.drafted_manifest())
        if result.report.reaches(fail_on):
            return 1
        return 0 if result.is_complete else CannotSeeError.exit_code

    exit_with(detonate_skill(settings, [reporter, timeline], warn, say, show))
