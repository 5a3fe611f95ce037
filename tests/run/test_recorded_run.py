"""The logic of `run` that needs no root, on a run that was recorded in the lab, on Debian 12.

`recorded/` has the manifest, the script, every audit record of the run, and what the proxy was asked.
"""

import gzip
import json
import os
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest

from fencekernel.evidence.reader import read_report
from fencekernel.evidence.recorder import Recorder, Retention
from fencekernel.policy.manifest import read_manifest
from fencekernel.policy.options import ManifestOptions
from fencekernel.run import runner
from fencekernel.run.plan import RunPlan
from fencekernel.sandbox.launch import User
from fencekernel.sandbox.proxy.server import ProxyRequest
from fencekernel.sandbox.proxy_events import ProxyEvents
from support.recorded_source import RecordedSource

RECORDED = Path(__file__).with_name("recorded")
RUN = json.loads((RECORDED / "run.json").read_text())
RECORDS = gzip.decompress((RECORDED / "audit.log.gz").read_bytes())
# The launcher removes its rules once the command's processes are gone.
END = RECORDS.rindex(b"\n", 0, RECORDS.index(b"op=remove_rule")) + 1


def replay(
    folder,
    *,
    during=RECORDS[:END],
    label=RUN["label"],
    sinks=(),
    suppress=(),
    proxy_dies=False,
):
    """Return the run's result and its warnings."""
    sandbox, network, warnings = mock.MagicMock(), mock.MagicMock(), []
    resources = sandbox.resources
    resources.name, resources.key, resources.folder = label, f"fencekernel-{RUN['label']}", folder
    resources.cgroup.pids.return_value = []
    source = RecordedSource(resources, RUN["pid"])
    sandbox.source.items.return_value, sandbox.source.rest = source.read_all(during), source.rest
    resources.remove_rules.side_effect = lambda: source.send(RECORDS[END:])
    sandbox.wait.side_effect = lambda _pid, poll, _terminal: poll() or 1
    network.proxy_events = ProxyEvents({RUN["proxy"].removeprefix("http://")})
    network.proxy.requests.side_effect = [[ProxyRequest(**request) for request in RUN["requests"]], []]
    network.proxy.has_died, network.variables.return_value = proxy_dies, {}
    user = User("agent", os.getuid(), os.getgid(), [], "/home/agent", "/bin/sh")
    manifest = read_manifest(str(RECORDED / "manifest.yaml"))
    plan = RunPlan(manifest, ["sh", "work.sh"], user, "/srv/web", user.home, ManifestOptions(trust=True), {})
    plan.suppress = suppress
    supervisor = mock.MagicMock(has_died=False)
    with (
        mock.patch.object(runner, "make_folders"),
        mock.patch.object(
            runner.mountns, "start_building", return_value=lambda: runner.mountns.Mounts(-1, [])
        ),
        mock.patch("fencekernel.sandbox.supervisor.process.Supervisor", return_value=supervisor),
        mock.patch.object(runner, "open_sandbox", return_value=nullcontext(sandbox)),
        mock.patch.object(runner, "RunNetwork", return_value=network),
    ):
        return runner.ConfinedRun(plan, warnings.append).run(sinks), warnings


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    return replay(tmp_path_factory.mktemp("run"))


def test_each_refusal_is_listed_once_with_its_count_and_no_allowed_act_is(replayed):
    assert {
        (denial.action, denial.resource, denial.program, denial.count)
        for denial in replayed[0].report.denials
    } == {
        ("read", "/home/agent/.ssh/id_ed25519", "cat", 1),
        ("read", "/srv/other/plan.txt", "cat", 2),
        ("exec", "/usr/bin/git", "dash", 1),
        ("connect", "files.example.com.example.net:80", "curl", 1),
        ("connect", "inner.files.example.com:80", "curl", 1),
        ("connect", "192.0.2.91:80", "curl", 1),
        ("connect", "127.0.0.1:53", "getent", 4),
        ("call", "socket(AF_UNIX)", "busctl", 1),
        ("call", "unshare(CLONE_NEWUSER)", "unshare", 1),
    }


@pytest.mark.parametrize(
    ("resource", "advice"),
    [
        ("/srv/other/plan.txt", '"/srv/other/**" to capabilities.filesystem.read'),
        ("/usr/bin/git", "add git to runtimes"),
        (
            "files.example.com.example.net:80",
            '"files.example.com.example.net" to capabilities.network.domains',
        ),
        ("inner.files.example.com:80", '"192.0.2.91:80" to capabilities.network.addresses'),
        ("192.0.2.91:80", "HTTPS_PROXY"),
        ("127.0.0.1:53", "HTTPS_PROXY"),
    ],
)
def test_a_denial_says_what_would_allow_it(replayed, resource, advice):
    (denial,) = (denial for denial in replayed[0].to_dict()["denials"] if denial["resource"] == resource)
    assert (advice in denial["mend"], denial["protection"], denial["incidental"]) == (True, None, False)


def test_a_protected_key_is_a_high_finding_and_names_its_protection(replayed):
    report = replayed[0].report
    assert [(found.rule, found.resource) for found in report.findings if found.severity == "high"] == [
        ("secret-read", "/home/agent/.ssh/id_ed25519")
    ]
    assert [denial.protection for denial in report.denials if denial.protection] == ["ssh"]


def test_each_request_is_its_own_processs(replayed):
    assert [(request.pid, request.host, request.outcome) for request in replayed[0].report.requests] == [
        (426, "files.example.com", "ok"),
        (430, "files.example.com", "ok"),
        (434, "files.example.com.example.net", "denied"),
        (436, "inner.files.example.com", "denied"),
    ]


def test_a_whole_run_has_no_gap_and_keeps_the_commands_status(replayed):
    result, warnings = replayed
    (session,) = result.report.sessions
    assert (result.status, result.report.gaps, session.confidences) == (1, [], {"high": 628})
    assert any("user namespace" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("change", "kinds"),
    [
        ({"during": RECORDS}, {"rules"}),
        ({"label": "another.run-1-1-0000"}, {"rules"}),
        ({"proxy_dies": True}, {"proxy"}),
        (
            {
                "during": RECORDS[: RECORDS.index(b"\ntype=SYSCALL", 200_000)]
                + RECORDS[RECORDS.index(b"\ntype=SYSCALL", 220_000) : END]
            },
            {"lost"},
        ),
    ],
    ids=["rules removed early", "nothing logged", "proxy died", "records lost"],
)
def test_what_could_not_be_seen_is_a_gap(tmp_path, change, kinds):
    assert kinds <= {gap.kind for gap in replay(tmp_path, **change)[0].report.gaps}


def test_its_recording_reads_as_its_report_with_a_suppression_kept(tmp_path):
    (tmp_path / "known.yaml").write_text(
        "suppress:\n- {rule: secret-read, reason: known, expires: 2999-01-01}\n"
    )
    recorder = Recorder(str(tmp_path / "kept"), None, Retention(1 << 30, 3600), print, source="run")
    report = replay(tmp_path, sinks=[recorder], suppress=[str(tmp_path / "known.yaml")])[0].report
    stored = read_report(str(tmp_path / "kept"))
    assert [finding.rule for finding in stored.suppressed] == ["secret-read"]
    assert sorted(found.key[::2] for found in stored.findings) == sorted(
        found.key[::2] for found in report.findings
    )
    assert (stored.sessions[0].confidences, stored.gaps) == ({"high": 628}, [])
