"""Notes the hosts, programs and secrets that a session uses, and reports those that earlier ones did not."""

from fencekernel.agents.programs import base_name, script_of
from fencekernel.detect.coded_rules import NEW_CAPABILITY
from fencekernel.detect.context import PACKAGED, Context
from fencekernel.detect.fields.table import EventFields
from fencekernel.detect.flows.sources import is_public_part
from fencekernel.detect.hosts import hosts_of, is_local, name_of
from fencekernel.detect.matches import match_of
from fencekernel.model.capabilities import MAX_NAME_LENGTH, MAX_OF_A_KIND, CapabilitySet
from fencekernel.model.finding import Finding
from fencekernel.policy.generalise import portable
from fencekernel.text.display import shorten
from fencekernel.text.masking import mask_name


class BaselineCheck:
    """Gathers one session's capabilities, and compares each new one with `earlier`."""

    def __init__(self, context: Context) -> None:
        self._context = context
        manifest = context.policy.name if context.policy else None
        self.own = CapabilitySet(manifest, context.workspace, context.home, context.session.start or 0)
        # What the earlier sessions used, if there were any.
        self.earlier: CapabilitySet | None = None

    def check(self, fields: EventFields) -> Finding | None:
        view = fields.view
        if view.event.kind == "exec":
            kind, names = "program", self._program(fields)
        elif view.destination:
            kind, names = "host", _hosts(fields)
        elif view.protection and view.protection.category == "secret" and view.event.outcome == "ok":
            is_file = not (view.event.directory or is_public_part(view))
            kind, names = "secret", [self._portable(str(view.path))] if is_file else []
        else:
            return None
        used = self.own.used[kind]
        names = [shorten(mask_name(name), MAX_NAME_LENGTH) for name in names if name not in used]
        if not names or fields["Runtime"] or len(used) >= MAX_OF_A_KIND:
            return None
        if view.event.outcome != "denied":
            used.update(names)
        new = [name for name in names if self.earlier and name not in self.earlier.used[kind]]
        if not new:
            return None
        match = match_of(NEW_CAPABILITY, fields)
        match.reasons.append(f"new {kind}: {', '.join(new)}")
        if (
            kind == "secret"
            and fields["Area"] != "workspace"
            and not (fields["Expected"] or fields["Trusted"])
        ):
            match.severity = "medium"
            match.reasons.append("secret (+1): it is one of the user's secrets")
        return match

    def _portable(self, path: str) -> str:
        return portable(path, self._context.workspace, self._context.home)

    def _program(self, fields: EventFields) -> list[str]:
        view = fields.view
        if fields["Dropped"] == "built":
            return []
        script = script_of(view.exe, view.argv)
        is_installed = script and script[0] == "/" and (PACKAGED.search(script) or script.startswith("/usr/"))
        program = str(script if is_installed else view.exe or view.path)
        return [self._portable(program) if self._context.is_projects_own(program) else base_name(program)]


def _hosts(fields: EventFields) -> list[str]:
    hosts = [host for host in hosts_of(fields.view) if not is_local(host)]
    # A registry's or a forge's address changes from day to day.
    if fields["Expected"]:
        hosts = [host for host in hosts if isinstance(host.host, str)]
    return list(map(name_of, hosts))
