"""Does once, in the launcher, the work that every run would repeat: imports, tables and compiled patterns."""

import io
import os
from importlib import import_module

from fencekernel.agents.programs import program_list
from fencekernel.detect.config import built_in_detection
from fencekernel.detect.context import Context
from fencekernel.model.report import Report
from fencekernel.model.session import Session
from fencekernel.policy.apparmor import render_profile
from fencekernel.policy.audit_rules import run_rule_lines
from fencekernel.policy.ceiling import Ceiling
from fencekernel.policy.choice import default_file
from fencekernel.policy.manifest import read_manifest
from fencekernel.policy.options import ResolveOptions
from fencekernel.policy.resolve import resolve
from fencekernel.policy.services import built_in_services
from fencekernel.policy.storage import policy_to_json
from fencekernel.report.text import print_report
from fencekernel.report.view import ReportView
from fencekernel.run.resolution import launcher_grants
from fencekernel.sandbox import seccomp
from fencekernel.text.masking import is_secret_variable

_HOME, _WORKSPACE = "/nonexistent", "/nonexistent/project"
# A run imports these only when it needs them. Large and rare ones are left out: they slow each fork.
_LATE_MODULES = (
    "policy.toolchains", "sandbox.audit_source", "sandbox.proxy.server",
    "telemetry.audit.health",
)  # fmt: skip


def warm_up() -> None:
    for name in _LATE_MODULES:
        import_module(f"fencekernel.{name}")
    program_list("shells")
    is_secret_variable("TERM", "xterm")
    launch = launcher_grants()._replace(private_tmp=True)
    policy = resolve(
        read_manifest(default_file()), ResolveOptions(_WORKSPACE, _HOME, "/bin/true", launch=launch)
    )
    render_profile(policy, "example")
    policy_to_json(policy)
    Context(Session("", "process", ""), _WORKSPACE, _HOME, policy)
    run_rule_lines(os.uname().machine, "example")
    print_report(ReportView(Report(denials=[]), masked=True), None, (), everything=False, file=io.StringIO())
    for load in (
        built_in_detection,
        built_in_services,
        Ceiling,
        seccomp.logged_bans,
        seccomp.supervised_calls,
    ):
        load()
