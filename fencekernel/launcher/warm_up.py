"""Does once, in the launcher, the work that every run would repeat: imports, tables and compiled patterns."""

import io
import os
from importlib import import_module

from fencekernel.detect.config import built_in_detection
from fencekernel.model.report import Report
from fencekernel.policy.apparmor import render_profile
from fencekernel.policy.audit_rules import run_rule_lines
from fencekernel.policy.ceiling import Ceiling
from fencekernel.policy.choice import default_file
from fencekernel.policy.manifest import read_manifest
from fencekernel.policy.options import ResolveOptions
from fencekernel.policy.resolve import resolve
from fencekernel.policy.services import built_in_services
from fencekernel.report.text import print_report
from fencekernel.report.view import ReportView
from fencekernel.run.resolution import launcher_grants
from fencekernel.sandbox import seccomp

# A run imports these only when it needs them. After an upgrade, it would then mix two versions.
_LATE_MODULES = (
    "evidence.signer", "policy.toolchains", "sandbox.audit_source", "sandbox.proxy.server",
    "telemetry.audit.health",
)  # fmt: skip


def warm_up() -> None:
    for name in _LATE_MODULES:
        import_module(f"fencekernel.{name}")
    import_module("pyroute2").IPRoute().close()
    options = ResolveOptions("/nonexistent/project", "/nonexistent", "/bin/true", launch=launcher_grants())
    render_profile(resolve(read_manifest(default_file()), options), "example")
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
