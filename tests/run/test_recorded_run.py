"""The logic of `run` that needs no root, on a run that was recorded in the lab, on Debian 12.

`recorded/` has the manifest, the script, every audit record of the run, and what the proxy was asked.
"""

import gzip
import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from fencekernel.detect.config import read_detection_config
from fencekernel.evidence.keys import generate
from fencekernel.evidence.layout import find_recordings
from fencekernel.evidence.reader import read_report
from fencekernel.evidence.signer import RunRecorder
from fencekernel.evidence.verify import verify
from fencekernel.model.event import Actor, Event
from fencekernel.model.gap import Gap
from fencekernel.model.run import RunRecord
from fencekernel.policy.history import PolicyHistory
from fencekernel.policy.manifest import read_manifest
from fencekernel.policy.options import ResolveOptions
from fencekernel.policy.resolve import resolve
from fencekernel.run.analysis import RunAnalysis
from fencekernel.run.confined import RunResult
from fencekernel.run.resolution import launcher_grants
from fencekernel.run.watcher import Ending, RunWatcher
from fencekernel.telemetry.audit import notices
from support.recorded_source import RecordedSource

RECORDED = Path(__file__).with_name("recorded")
RUN = json.loads((RECORDED / "run.json").read_text())
RECORDS = gzip.decompress((RECORDED / "audit.log.gz").read_bytes())
# The launcher removes its rules once the command's processes are gone.
END = RECORDS.rindex(b"\n", 0, RECORDS.index(b"op=remove_rule")) + 1


def as_notice(request):
    """Return the event by which the control process tells of a request."""
    notice = {key: request[key] for key in ("outcome", "wanted", "address", "why")}
    notice |= {"kind": "request", "label": RUN["label"], "asked": request["time"], "client": request["pid"]}
    body = b"pid=1 uid=0 msg='%s'" % notices.encode(notice | {"refusal": request.get("kind")})
    return Event("", request["time"], "other", Actor(), notice=notices.decode(body))


def replay(
    folder, *, during=RECORDS[:END], label=RUN["label"], sinks=(), suppress=(), proxy_dies=False, lost=()
):
    """Return the run's result and its warnings."""
    root, network, warnings = mock.MagicMock(), mock.MagicMock(), []
    source = RecordedSource(SimpleNamespace(name=label, key=f"fencekernel-{RUN['label']}"), RUN["pid"])
    items = source.read_all(during)
    answers = {"remove_rules": lambda: source.send(RECORDS[END:]), "lost": lambda: lost}
    root.call.side_effect = lambda name: answers[name]()
    root.receive.side_effect, root.is_ready.side_effect = [RUN["pid"], Ending(1, 0)], [False, True]
    items += map(as_notice, RUN["requests"])
    listeners = [RUN["proxy"].removeprefix("http://")]
    record = RunRecord(
        "0a0b0c0d", label, "agent", 1000, "web", "m.yaml", "", "/srv/web", "sh", 1.0, listeners
    )
    network.proxy.has_died = proxy_dies
    launch = launcher_grants(str(folder))._replace(private_tmp=True)
    options = ResolveOptions("/srv/web", "/home/agent", "/bin/sh", trust=True, launch=launch)
    policy = resolve(read_manifest(str(RECORDED / "manifest.yaml")), options)
    analysis = RunAnalysis(
        policy,
        PolicyHistory({}.get, record),
        read_detection_config((), suppress, warnings.append),
        (),
        sinks,
        mock.Mock(),
    )
    read = SimpleNamespace(items=lambda: items, rest=source.rest, launched=set(), is_idle=True)
    watcher = RunWatcher(analysis, read, network, mock.MagicMock(has_died=False))
    ending, report = watcher.watch(root, warnings.append)
    return RunResult(ending.status, report, label, ending.stopped), warnings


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


@pytest.mark.parametrize(("call", "is_minor"), [(b"425", True), (b"272", False)], ids=["io_uring", "unshare"])
def test_trying_io_uring_is_minor_in_any_program(tmp_path, call, is_minor):
    report = replay(
        tmp_path, during=RECORDS[:END].replace(b"syscall=272 compat", b"syscall=%s compat" % call)
    )[0].report
    (denial,) = (denial for denial in report.denials if denial.program == "unshare")
    (finding,) = (found for found in report.findings if denial.resource.startswith(found.resource or "?"))
    assert (denial.incidental, finding.severity) == (is_minor, "low" if is_minor else "medium")


@pytest.mark.parametrize(("second", "shown"), [("cat", ("cat", True, 2)), ("ls", ("ls", False, 2))])
def test_an_incidental_denial_hides_no_later_one_that_matters(tmp_path, second, shown):
    # Listing a folder above the workspace is routine, except for a program whose job that is.
    records = RECORDS[:END].replace(b'name="/srv/other/plan.txt"', b'name="/srv/"')
    last = records.rindex(b"type=AVC", 0, records.rindex(b'name="/srv/" pid='))
    start = records.rindex(b"type=SYSCALL", 0, records.rindex(b'a0="cat"', 0, last))
    records = records[:start] + records[start:].replace(b'cat"', second.encode() + b'"')
    (denial,) = (
        denial for denial in replay(tmp_path, during=records)[0].report.denials if denial.resource == "/srv/"
    )
    assert (denial.program, denial.incidental, denial.count) == shown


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
        ({"lost": [Gap("lost", "the kernel dropped audit records", 3)]}, {"lost"}),
        (
            {
                "during": RECORDS[: RECORDS.index(b"\ntype=SYSCALL", 200_000)]
                + RECORDS[RECORDS.index(b"\ntype=SYSCALL", 220_000) : END]
            },
            {"lost"},
        ),
    ],
    ids=["rules removed early", "nothing logged", "proxy died", "the kernel counted a loss", "records lost"],
)
def test_what_could_not_be_seen_is_a_gap(tmp_path, change, kinds):
    assert kinds <= {gap.kind for gap in replay(tmp_path, **change)[0].report.gaps}


def test_its_recording_reads_as_its_report_with_a_suppression_kept(tmp_path, monkeypatch):
    monkeypatch.setattr("fencekernel.system.systemd.JOURNAL_SOCKET", str(tmp_path / "no-journal"))
    (tmp_path / "known.yaml").write_text(
        "suppress:\n- {rule: secret-read, reason: known, expires: 2999-01-01}\n"
    )
    key = generate(str(tmp_path / "key"))
    recorder = RunRecorder(str(tmp_path / "kept"), str(tmp_path / "key"), print)
    report = replay(tmp_path, sinks=[recorder], suppress=[str(tmp_path / "known.yaml")])[0].report
    recorder.close()
    assert [part.status for part in verify(*find_recordings(str(tmp_path / "kept")), key)] == ["intact"]
    stored = read_report(str(tmp_path / "kept"))
    assert [finding.rule for finding in stored.suppressed] == ["secret-read"]
    assert sorted(found.key[::2] for found in stored.findings) == sorted(
        found.key[::2] for found in report.findings
    )
    assert (stored.denials, stored.requests) == (report.denials, report.requests)
    assert stored.sessions[0].run.to_dict() == report.sessions[0].run.to_dict()
    assert (stored.sessions[0].confidences, stored.gaps) == ({"high": 628}, [])
