"""Observes some work, by running it or from a recording, and drafts or updates a manifest for it."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from fencekernel.evidence.reader import read_report
from fencekernel.learn.draft import Draft, draft, empty_manifest
from fencekernel.learn.editing import check_editable
from fencekernel.learn.learning_policy import AUDITED, GRANTS, broad_manifest
from fencekernel.learn.observed import Observed
from fencekernel.model.errors import CannotSeeError, InputError, Warn
from fencekernel.model.gap import Gap
from fencekernel.policy.apparmor import check_name, slug
from fencekernel.policy.extends import with_bases
from fencekernel.policy.manifest import parse_manifest, read_manifest
from fencekernel.policy.options import ResolveOptions
from fencekernel.run.confined import ConfinedRun, RunResult
from fencekernel.run.plan import failures_as_125, make_plan
from fencekernel.run.resolution import launcher_grants
from fencekernel.run.settings import CommandSettings
from fencekernel.system.files import ResultFile, has_content
from fencekernel.system.users import local_home
from fencekernel.system.yamlfile import read_text


@dataclass(frozen=True)
class LearnSettings:
    """The arguments and options of `fencekernel learn`. It has either a command's argv or a recording."""

    command: CommandSettings
    recording: str | None = None
    update: str | None = None
    output: str | None = None
    name: str | None = None


class Learner:
    """Carries out one `learn` command. It checks and opens its files before anything runs."""

    def __init__(self, settings: LearnSettings, warn: Warn, on_gaps: Callable[[list[Gap]], None]) -> None:
        self._settings, self._options, self._warn = settings, settings.command.options, warn
        update, output = settings.update, settings.output
        self._base = None
        if update:
            self._base = with_bases(read_manifest(update), local_home(self._options.home, self._options.user))
        if output and has_content(output) and not (update and os.path.samefile(update, output)):
            hint = f"name a new file, or add --update {output}"
            raise InputError("exists already", source=output, hint=hint)
        self._name = settings.name and check_name(settings.name)
        text = read_text(update) if update else ""
        if update:
            check_editable(text, update)
        # The manifest that is being updated, with LF line endings.
        self.before, self._newline = text.replace("\r\n", "\n"), "\r\n" if "\r\n" in text else "\n"
        self._file = ResultFile(output) if output else None
        self._seen, self._on_gaps = Observed(), on_gaps

    def observe(self, show: Callable[[ResolveOptions], None]) -> int:
        """Run the command or read the recording, give `show` where the work was done, and return its status.

        After a command, `show` is called in the process that analysed it.
        """

        def show_at(workspace: str, home: str) -> None:
            show(self._options.at(workspace, home)._replace(launch=launcher_grants()))

        if not self._settings.recording:
            return self._run(show_at)
        show_at(*self._read(self._settings.recording))
        return 0

    def _run(self, show_at: Callable[[str, str], None]) -> int:
        def show(result: RunResult) -> None:
            self._on_gaps(result.report.gaps)
            if result.status:
                self._warn(f"the command ended with status {result.status}, so the draft may be incomplete")
            show_at(plan.workspace, plan.home)

        command = self._settings.command
        with failures_as_125():
            manifest = broad_manifest(command.argv, self._base, trust=self._options.trust)
            plan = make_plan(lambda *_: manifest, command, self._warn)
            plan.grants, plan.audited = GRANTS, AUDITED
            if self._file:
                plan.add_output(self._file.path, self._file.descriptor)
            return ConfinedRun(plan, self._warn).run([self._seen], show)

    def _read(self, name: str) -> tuple[str, str]:
        report, seen, options = read_report(name, self._seen), self._seen, self._options
        self._on_gaps(report.gaps)
        last = report.sessions[-1]
        if not seen.programs and not seen.files:
            raise CannotSeeError("holds no program and no file", source=name, hint="name another recording")
        if any(not isinstance(destination.host, str) for destination in seen.destinations):
            self._warn(
                "the recording has addresses but no names; add the names to capabilities.network.domains"
            )
        home = local_home(options.home, options.user) if options.names_home or not last.home else last.home
        return os.path.abspath(options.workspace or last.session.cwd or "."), home

    def draft(self, where: ResolveOptions) -> Draft:
        text = self.before or empty_manifest(self._name or slug(os.path.basename(where.workspace)))
        source = self._settings.update or self._settings.output or "manifest.yaml"
        return draft(text, source, self._seen, where)

    def newly_needs_trust(self, text: str) -> bool:
        had_addresses = self._base and self._base["addresses"]
        return bool(parse_manifest(text, "draft")["addresses"]) and not had_addresses

    def save(self, text: str) -> bool:
        """Write the manifest to the output file, and return whether there is one."""
        if self._file:
            self._file.write(text.replace("\n", self._newline))
        return self._file is not None
