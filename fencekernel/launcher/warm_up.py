"""Does once, in the launcher, the work that every run would repeat: imports, tables and compiled patterns."""

import io
import json
import os
from importlib import import_module

from fencekernel.agents.programs import program_list
from fencekernel.detect.config import built_in_detection
from fencekernel.model.event import Actor, Event
from fencekernel.model.report import Report
from fencekernel.model.run import RunRecord
from fencekernel.policy.apparmor import render_profile
from fencekernel.policy.audit_rules import run_rule_lines
from fencekernel.policy.ceiling import Ceiling
from fencekernel.policy.choice import default_file
from fencekernel.policy.history import PolicyHistory
from fencekernel.policy.manifest import read_manifest
from fencekernel.policy.model import Policy
from fencekernel.policy.options import ResolveOptions
from fencekernel.policy.resolve import resolve
from fencekernel.policy.services import built_in_services
from fencekernel.policy.storage import policy_from_json, policy_to_json
from fencekernel.report.text import print_report
from fencekernel.report.view import ReportView
from fencekernel.run.analysis import RunAnalysis
from fencekernel.run.request_feed import RequestFeed
from fencekernel.run.resolution import launcher_grants
from fencekernel.sandbox import seccomp
from fencekernel.sandbox.control_link import ControlLink
from fencekernel.system.channel import Channel
from fencekernel.text.masking import is_secret_variable

_HOME, _WORKSPACE = "/nonexistent", "/nonexistent/project"
# A run imports these only when it needs them. Large and rare ones are left out: they slow each fork.
_LATE_MODULES = (
    "policy.toolchains", "sandbox.audit_source", "sandbox.proxy.server",
    "telemetry.audit.health",
)  # fmt: skip


def _analyse_example(policy: Policy) -> Report:
    """Return the report on a made-up run of `true`."""
    actor = Actor(2, 1, 1000, 1, "/usr/bin/true", "true", "example")
    events = [Event("1.000:1", 1, "exec", actor, outcome="ok", argv=["true"], path=actor.exe)]
    for path in ("/etc/ld.so.cache", "/lib/libc.so.6", "/usr/lib/locale/locale-archive"):
        events.append(
            Event(f"1.000:{len(events) + 1}", 1, "open", actor, outcome="ok", path=path, access="read")
        )
    record = RunRecord("0", "example", "nobody", 1000, policy.name, "", "", _WORKSPACE, "true", 1, [])
    ours, theirs = Channel.pair()
    with ours.link, theirs.link:
        history, feed = PolicyHistory(lambda _: None, record), RequestFeed(ControlLink(ours))
        analysis = RunAnalysis(policy, history, built_in_detection(), (), (), feed)
        analysis.take(events)
        return analysis.finish()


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
    policy_from_json(json.loads(json.dumps(policy_to_json(policy))))
    run_rule_lines(os.uname().machine, "example", is_narrow=True)
    print_report(
        ReportView(_analyse_example(policy), masked=True), None, (), everything=False, file=io.StringIO()
    )
    for load in (
        built_in_detection,
        built_in_services,
        Ceiling,
        seccomp.logged_bans,
        seccomp.supervised_calls,
    ):
        load()
