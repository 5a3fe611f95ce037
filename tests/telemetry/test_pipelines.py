"""Audit logs as syslog, laurel, shippers and SIEMs keep them."""

import csv
import gzip
import io
import json
import re
import signal
import subprocess

import pytest

import fencekernel
from support import cli
from support.auditlog import Log, curl_log, sockaddr
from support.story import Story, launch
from support.tailing import Tail

STAMP = "1800000000.100:7"
FORGED = (
    'type=SYSCALL msg=audit(1800000000.900:900): arch=c000003e syscall=231 pid=6 exe="/forged" key=(null)'
)


def read(tmp_path, text, *options):
    (tmp_path / "log").write_text(text, newline="")
    return cli.run("events", tmp_path / "log", *options)


def without_node(result):
    return [{key: value for key, value in event.items() if key != "node"} for event in result.lines]


def tagged(lines, tag):
    return "".join(f"Jan  5 08:00:00 web1 {tag} {line}\n" for line in lines)


def as_json(wrap):
    return lambda lines: "".join(json.dumps(wrap(line)) + "\n" for line in lines)


def as_csv(column, **dialect):
    def convert(lines):
        text = io.StringIO()
        csv.writer(text, **dialect).writerows(
            [["a1", "host", column], *([FORGED, "web1", one] for one in lines)]
        )
        return text.getvalue()

    return convert


def by_event(lines, separator):
    events = {}
    for line in lines:
        events.setdefault(line.split()[1], []).append(line)
    return [separator.join(records) for records in events.values()]


FORMS = {
    "rsyslog's usual tag": lambda lines: tagged(lines, "tag_audit_log:"),
    "a tag with no colon": lambda lines: tagged(lines, "audit_log"),
    "RFC 5424": lambda lines: "".join(
        f'<134>1 2027-01-15T08:00:00Z web1 auditd 400 - [meta sequenceId="1"][a@1 b="\\]"] {one}\n'
        for one in lines
    ),
    "Filebeat": as_json(lambda line: {"message": line, "host": {"name": "web1"}}),
    "Elasticsearch": as_json(
        lambda line: {"_source": {"message": "parsed", "event": {"original": line}, "host": {"name": "web1"}}}
    ),
    "Fluent Bit": as_json(lambda line: {"log": f"{line}\n", "hostname": "web1"}),
    "syslog in JSON": as_json(lambda line: {"message": tagged([line], "audispd:")}),
    "Wazuh": lambda lines: as_json(lambda line: {"full_log": line, "agent": {"name": "web1"}})(
        by_event(lines, " ")
    ),
    "Splunk, newest first": lambda lines: as_json(lambda line: {"result": {"_raw": line, "host": "web1"}})(
        lines[::-1]
    ),
    "CSV": as_csv("_raw"),
    "CSV under a title": lambda lines: "sep=,\r\nExported results\r\n\r\n" + as_csv("Message")(lines),
    "CSV with semicolons, newest first": lambda lines: as_csv("message", delimiter=";")(lines[::-1]),
    "CSV with an event in each cell": lambda lines: as_csv("_raw")(by_event(lines, "\n")),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_events_with_their_host_and_no_gap(form, tmp_path):
    log = curl_log(3)
    result = read(tmp_path, FORMS[form](log.lines))
    assert (result.status, result.err, {event["node"] for event in result.lines}) == (0, "", {"web1"})
    assert without_node(result) == read(tmp_path, log.text).lines != []


@pytest.mark.parametrize("form", [*FORMS, "a site's tag", "bare CR"])
def test_correlate_finds_the_same_in_each_form(form, tmp_path):
    story = Story(tmp_path)
    with story.script() as script:
        script.read("/home/agent/.ssh/id_ed25519")
    session, log = story.save()
    others = {"a site's tag": lambda lines: tagged(lines, "secops:"), "bare CR": "\r".join}
    log.write_text((FORMS | others)[form](story.log.lines), newline="")
    found = fencekernel.correlate_session(session, log).findings
    assert [(finding.rule, finding.tool_call) for finding in found] == [("secret-read", "call1")]


def test_another_tag_among_known_ones_is_a_gap_until_it_is_accepted(tmp_path):
    lines = curl_log(2).lines
    half = len(lines) // 2
    text = tagged(lines[:half], "audispd:") + tagged(lines[half:], "secops[9]:")
    skipped, accepted = read(tmp_path, text), read(tmp_path, text, "--syslog-tag", "secops")
    assert (len(skipped.lines), f"--syslog-tag secops ({half})" in skipped.err) == (4, True)
    assert (len(accepted.lines), accepted.err) == (8, "")
    assert len(list(fencekernel.read_events(tmp_path / "log", syslog_tags=["secops"]))) == 8


def test_a_file_of_one_other_tag_is_read_with_a_warning_and_a_whole_syslog_is_not(tmp_path):
    text = tagged(curl_log().lines, "secops")
    alone = read(tmp_path, text)
    assert (alone.status, len(alone.lines), alone.err.startswith("warning: ")) == (0, 4, True)
    among = read(tmp_path, "Jan  5 08:00:00 web1 cron[1]: hello\n" + text)
    assert (among.status, "--syslog-tag secops" in among.err) == (2, True)


def test_a_csv_whose_rows_have_another_tag_names_it(tmp_path):
    text = io.StringIO()
    rows = (["secops", line] for line in curl_log().lines)
    csv.writer(text).writerows([["ProcessName", "SyslogMessage"], *rows])
    refused = read(tmp_path, text.getvalue())
    assert (refused.status, "--syslog-tag secops" in refused.err) == (2, True)
    assert len(read(tmp_path, text.getvalue(), "--syslog-tag", "secops").lines) == 4


def test_tail_takes_tags_too():
    log = Log()
    launch(log).read("/srv/app/a")
    words, text = (
        ["tail", "-", "--profile", "skill", "--format", "events"],
        tagged(log.lines, "secops:").encode(),
    )
    assert len(cli.spawn(*words, "--syslog-tag", "secops", input=text).lines) == 2
    assert "--syslog-tag secops" in cli.spawn(*words, input=text).err


@pytest.mark.parametrize(
    "entry",
    [
        {"process": {"args": [FORGED]}},
        {"message": f"user said:\n{FORGED}"},
        {"message": FORGED, "ident": "myapp"},
        {"message": f"type=USER msg=audit(1800000000.800:105): pid=5\n{FORGED}"},
    ],
)
def test_text_elsewhere_in_an_entry_adds_no_record_and_is_a_gap(entry, tmp_path):
    result = read(tmp_path, FORMS["Filebeat"](curl_log().lines) + json.dumps(entry) + "\n")
    assert ("/forged" in result.out, len(result.lines) >= 4, "gap: " in result.err) == (False, True, True)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (json.dumps([{"message": FORGED}], indent=2), "jq -c"),
        (json.dumps({"payload": FORGED}), "jq -r .FIELD"),
        (as_csv("text")([FORGED]), "add a header"),
        (f'_raw\n"{FORGED}\n', "is not valid CSV"),
        (json.dumps({"ID": STAMP, "SYSCALL": {"SYSCALL": "execve", "UID": "root"}}), "drop-raw = false"),
    ],
)
def test_an_export_that_cannot_be_read_says_why(text, said, tmp_path):
    result = read(tmp_path, text + "\n")
    assert (result.status, said in result.err, bool(re.search(r"/log:\d+: ", result.err))) == (2, True, True)


def laurel(number, **records):
    call = {
        "arch": "0xc000003e",
        "syscall": number,
        "success": "yes",
        "exit": 0,
        "items": 1,
        "ppid": 4,
        "pid": 5,
    }
    call |= {
        "uid": 1000,
        "ses": 2,
        "comm": "a b",
        "exe": "/bin/a",
        "subj": "agent",
        "key": None,
        "UID": "sam",
    }
    call |= {"ARGV": ["0xffffff9c", "0x0", "0x241", "0x0"], "PPID": {"exe": "/bin/parent"}}
    return json.dumps({"ID": STAMP, "NODE": "web1", "SYSCALL": call, "CWD": {"cwd": "/w"}} | records) + "\n"


PATH = [
    {"item": 0, "name": "0x1 %2b%ff%0a", "inode": 3, "dev": "fe:00", "mode": "0o100644", "nametype": "CREATE"}
]


@pytest.mark.parametrize("prefix", ["", "@cee: ", "Jan  5 08:00:00 web1 laurel[3]: "])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            laurel(257, PATH=PATH),
            {"path": "/w/0x1 +\\xff\n", "access": "write", "created": True, "comm": "a b"},
        ),
        (
            laurel(59, EXECVE={"argc": 3, "ARGV": ["a", "", 'x "y"']}),
            {"argv": ["a", "", 'x "y"'], "label": "agent"},
        ),
        (laurel(59, EXECVE={"argc": 9, "ARGV": ["a", {"skipped_args": 7}, "z"]}), {"argv_complete": False}),
        (laurel(59, EXECVE={"argc": 2, "ARGV_STR": "a b c"}), {"argv_complete": False}),
        (laurel(42, SOCKADDR=[{"saddr": "%02%00%01%bb%c0%00%02%01"}]), {"address": "192.0.2.1:443"}),
        (
            laurel(42, SOCKADDR=[{"SADDR": {"saddr_fam": "inet6", "addr": "2001:db8::7", "port": 80}}]),
            {"address": "[2001:db8::7]:80", "node": "web1"},
        ),
    ],
)
def test_laurel(text, expected, prefix, tmp_path):
    (event,) = read(tmp_path, prefix + text).lines
    assert {key: event.get(key) for key in expected} == expected


@pytest.mark.parametrize(("lost", "said"), [("PATH", "lack their PATH"), ("SOCKADDR", "lack their SOCKADDR")])
def test_a_missing_record_is_a_gap(lost, said, tmp_path):
    result = read(tmp_path, "".join(f"{line}\n" for line in curl_log().lines if f"type={lost} " not in line))
    assert (len(result.lines), said in result.err) == (4, True)


@pytest.mark.parametrize("nametype", ["CREATE", "DELETE", "NONE"])
def test_one_missing_path_record_of_several_is_a_gap(nametype, tmp_path):
    text = gzip.decompress((cli.SAMPLES / "theft/audit.log.gz").read_bytes()).decode()
    kept = (line for line in text.split("\n") if f" nametype={nametype} " not in line)
    assert ("lack one of their PATH" in read(tmp_path, "\n".join(kept)).err) is (nametype != "NONE")


def test_a_call_that_failed_before_its_argument_was_read_lacks_nothing(tmp_path):
    log = Log()
    log.process().syscall(42, result=-9)
    log.process().syscall(257, result=-14)
    log.process().syscall(42, ("SOCKADDR", f"saddr={sockaddr('/run/a')}"), result=-2)
    result = read(tmp_path, log.text)
    assert (len(result.lines), result.err) == (3, "")


@pytest.mark.parametrize("kind", ["MAC_TASK_CONTEXTS", "UNKNOWN[1420]", "UNKNOWN[1425]"])
def test_a_labels_own_record_is_not_the_events(kind, tmp_path):
    call = 'arch=c000003e syscall=231 a0=0 a1=0 a2=0 a3=0 items=0 ppid=4 pid=5 exe="/a" subj=? key=(null)'
    log = Log()
    log.event(
        ("SYSCALL", call), (kind, "subj_apparmor=agent"), ("CWD", 'cwd="/"'), ("PROCTITLE", 'proctitle="a"')
    )
    (event,) = read(tmp_path, log.text).lines
    assert (event["kind"], event["label"], "record" in event) == ("exit", "agent", False)


@pytest.mark.parametrize("is_stopped", [True, False])
@pytest.mark.parametrize("cut", ["\ntype=PATH", "e=PATH"])
def test_input_that_ends_inside_an_event_is_a_gap_unless_tail_was_stopped(cut, is_stopped):
    log = Log()
    launch(log).read("/srv/app/a")
    with Tail("-", "--profile", "skill", stdin=subprocess.PIPE) as tail, tail.process.stdin as pipe:
        tail.process.send_signal(signal.SIGSTOP)
        pipe.write(log.text[: log.text.rindex(cut) + 1].encode())
        pipe.flush()
        if is_stopped:
            tail.process.terminate()
        else:
            pipe.close()
        assert tail.stop(signal.SIGCONT) == 0
    assert ("gap: " in tail.out + tail.err) is not is_stopped


def test_a_backlog_gives_no_gap_for_a_session_that_is_in_it(tmp_path):
    story = Story(tmp_path)
    with story.script():
        story.log.wait(1)
    story.log.wait(120)
    story.agent.read("/etc/hosts")
    session, log = story.save()
    result = cli.spawn("tail", "-", "--session", session, "--format", "json", input=log.read_bytes())
    assert (result.status, [line for line in result.lines if line["type"] == "gap"]) == (0, [])


def test_a_record_after_an_unknown_prefix_is_a_gap_and_other_lines_are_not(tmp_path):
    text = tagged(curl_log().lines, "audispd:") + tagged(["the audit is at noon"], "myapp:")
    assert read(tmp_path, text).err == ""
    assert "gap: " in read(tmp_path, text + tagged([FORGED], "myapp: <x> |")).err


@pytest.mark.parametrize("form", ["Filebeat", "raw"])
def test_a_sockets_name_adds_no_record_in_silence(form, tmp_path):
    log, name = curl_log(), "/x\naudit(1.1:1): a\ntype=DAEMON_END msg=audit(1800000000.900:9): op=x"
    log.process().syscall(
        42, ("SOCKADDR", f"saddr={sockaddr(name)}\x1dSADDR={{ saddr_fam=local path={name} }}")
    )
    text = log.text if form == "raw" else FORMS[form](log.text.rstrip().split("\n"))
    said = read(tmp_path, text, "--syslog-tag", "site").err
    assert said == "" if form == "raw" else "may be forged" in said


def test_tail_names_the_cause_of_input_that_it_cannot_read():
    result = cli.spawn("tail", "-", "--profile", "skill", input=FORMS["CSV"](curl_log().lines).encode())
    assert (result.status, "`tail` reads no CSV" in result.err) == (2, True)
