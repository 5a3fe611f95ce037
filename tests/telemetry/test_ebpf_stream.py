"""The BPF program's records, and saved streams of them. The lab tests the program itself."""

import errno
import json

import pytest

from fencekernel.model.codec import stored_members
from fencekernel.telemetry.ebpf.records import (
    CUT,
    FROM_HOOK,
    HEAD,
    UNFINISHED,
    WALKED,
    Decoder,
    ProcessPaths,
    RingRecord,
)
from fencekernel.telemetry.ebpf.saved import STREAM_HEADER
from support import cli

BOOT = 1_800_000_000.0


def record(kind, parts=(), *, result=0, detail=0, marks=0, label=1, syscall=0, data=b""):
    ends = [0] * 4
    for index, part in enumerate(parts):
        data += part
        ends[index] = len(data)
    return (
        HEAD.pack(
            10**9, result, detail, 50, 50, 49, 1000, 7, kind, marks, label, syscall, *ends, len(data), b"cat"
        )
        + data
    )


def decoded(*records):
    decoder = Decoder(BOOT, lambda _: ProcessPaths("/usr/bin/dash", "/srv"))
    decoder.labels.append("skill")
    return [event for each in records for event in decoder.feed(each)] + decoder.overdue(float("inf"))


ARGUMENTS = record(RingRecord.ARGUMENTS, data=b"cat\0a b\0")
PLACES = (b"app\0srv\0", b"/bin/cat\0", b"cat\0bin\0usr\0")
EXEC = record(RingRecord.EXEC, PLACES, detail=8, marks=WALKED | WALKED << 2)
REFUSED = record(RingRecord.OPEN, (b"", b"/home/sam/.ssh/id_rsa\0"), result=-errno.EACCES, marks=FROM_HOOK)


def test_an_exec_has_its_arguments_and_says_when_some_were_lost():
    (whole,), (partial,) = decoded(ARGUMENTS, EXEC), decoded(EXEC)
    assert (whole.argv, whole.cwd, whole.actor.exe, whole.time) == (
        ["cat", "a b"],
        "/srv/app",
        "/usr/bin/cat",
        BOOT + 1,
    )
    assert (whole.argv_complete, partial.argv_complete) == (True, False)


@pytest.mark.parametrize(
    ("marks", "label", "outcome"), [(FROM_HOOK, 1, "denied"), (FROM_HOOK, 0, "failed"), (0, 1, "failed")]
)
def test_only_the_hooks_refusal_under_a_profile_is_apparmors(marks, label, outcome):
    (event,) = decoded(
        record(RingRecord.OPEN, (b"", b"/x\0"), result=-errno.EACCES, marks=marks, label=label, syscall=257)
    )
    assert (event.path, event.outcome) == ("/x", outcome)


def test_a_path_too_deep_to_walk_is_not_passed_off_as_whole():
    (event,) = decoded(record(RingRecord.OPEN, (b"c\0b\0", b""), result=3, marks=WALKED | CUT, syscall=257))
    assert (event.path, event.path_resolved) == ("b/c", False)


def test_a_connect_gets_its_syscalls_result_or_stays_pending():
    attempt = record(
        RingRecord.CONNECT, (b"", bytes([2, 0, 0, 80, 192, 0, 2, 1]) + bytes(8)), marks=FROM_HOOK | UNFINISHED
    )
    (failed,), (pending,) = (
        decoded(attempt, record(RingRecord.RESULT, result=-errno.ECONNREFUSED, syscall=42)),
        decoded(attempt),
    )
    assert (failed.address, failed.outcome, pending.outcome) == ("192.0.2.1:80", "failed", "pending")


def test_a_saved_stream_reads_back_with_its_gaps_and_a_later_schema_is_refused(tmp_path):
    lines = [f"{{{stored_members(each, masked=False)}}}" for each in decoded(ARGUMENTS, EXEC, REFUSED)]
    lost = json.dumps({"type": "gap", "kind": "lost", "message": "the ring was full", "count": 9})
    path = tmp_path / "stream"
    path.write_text("\r\n".join([json.dumps(STREAM_HEADER), *lines, lost, lines[0][:30]]))
    result = cli.run("events", path)
    assert result.lines == [json.loads(line) for line in lines]
    assert "the ring was full (9)" in result.err and "stream:5: " in result.err
    path.write_text("\n".join([json.dumps(STREAM_HEADER | {"schema": 2}), *lines]))
    assert "upgrade fencekernel" in cli.run("events", path).err
