"""`make fuzz`: coverage-guided fuzzing of the audit parser, then a check that no line's cost outgrows it."""

import gzip
import json
import re
import sys
import tempfile
import time
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["fencekernel"]):
    from fencekernel.correlate.calls import CallIndex
    from fencekernel.correlate.processes import ProcessTable
    from fencekernel.model.codec import event_members, raw_records
    from fencekernel.model.event import Event
    from fencekernel.model.session import Session
    from fencekernel.telemetry.audit.assemble import Assembler
    from fencekernel.telemetry.audit.files import Block, cut_into_blocks
    from fencekernel.telemetry.audit.reader import decode_batch

from support.cli import SAMPLES

HEAD = b"type=%s msg=audit(1.000:1): "
FOREIGN = [
    b"Jan  1 00:00:00 host kernel: [ 1.5] audit: type=1400 audit(1.000:2): "
    b'apparmor="DENIED" operation="open" name="/a" pid=2',
    b'{"_TRANSPORT":"audit","_AUDIT_TYPE":"1307","_AUDIT_ID":"3",'
    b'"_SOURCE_REALTIME_TIMESTAMP":"1000000","MESSAGE":"CWD cwd=2F"}',
    b"node=a type=URINGOP msg=audit(1.000:4): uring_op=18 success=yes exit=0 items=0 ppid=1 pid=2",
    b"audit(1.000:5): REJECTING r access to /a (b(2) profile /c active /c)",
]
CALLS = CallIndex(Session("s", "other", "s"))


def parse(data):
    assembler, table = Assembler(), ProcessTable()
    items = [
        item
        for block in cut_into_blocks([data], "log")
        if isinstance(block, Block)
        for item in assembler.feed(block)
    ]
    for item in decode_batch(items + assembler.flush()):
        if isinstance(item, Event):
            json.loads(f"{{{event_members(item)}}}")
            raw_records(item, masked=True)
            table.observe(item)
            CALLS.match_command(item)


def seeds():
    """One recorded event of each syscall and record type."""
    events = {}
    for line in gzip.decompress((SAMPLES / "theft/audit.log.gz").read_bytes()).split(b"\n")[:-1]:
        events.setdefault(line.split(b" ")[1], []).append(line[:600])
    texts = (b"\n".join(lines) + b"\n" for lines in events.values())
    return [
        *{tuple(re.findall(rb"(?m)^type=\w+| syscall=\d+", text)): text for text in texts}.values(),
        *FOREIGN,
    ]


def check_growth():
    """Try each start of a line with each filler, at two lengths. Quadratic cost shows as 16 times."""
    syscall = (
        HEAD % b"SYSCALL"
        + b"arch=c000003e syscall=59 success=yes exit=0 a0=0 a1=0 a2=0 a3=0 items=0 ppid=1 pid=2 "
    )
    starts = [
        b"",
        b"node=",
        b"audit(",
        b"{",
        b"Jan  1 00:00:00 ",
        syscall,
        syscall + b"subj=",
        FOREIGN[0],
        FOREIGN[3][:26],
    ]
    starts += [
        HEAD % kind
        for kind in (b"EXECVE", b"PATH", b"AVC", b"SOCKADDR", b"USER", b"CONFIG_CHANGE", b"UNKNOWN[1420]")
    ]
    fillers = [
        b"a",
        b" ",
        b'"',
        b"a=",
        b' a1="',
        b" a1[0]=41",
        b"0",
        b"(",
        b"[",
        b" key=",
        b"audit(",
        b"type=",
        b"node=a ",
        b"ID=",
        b"\\",
    ]
    lines = [
        lambda n, start=start, filler=filler: start + filler * (n // len(filler))
        for start in starts
        for filler in fillers
    ]
    for filler in (
        b"token",
        b"token=",
        b"://",
        b"a:",
        b"-----BEGIN PRIVATE KEY-----",
        b"eyJ",
        b"--",
        b'key_key="',
        b"eval '",
        b'sh -c "',
        b"sk-",
        b"EXIT\n)",
    ):
        lines.append(
            lambda n, filler=filler: (
                HEAD % b"EXECVE"
                + b'argc=3 a0="sh" a1="-c" a2='
                + (b"__code=$?" + filler * (n // 2 // len(filler))).hex().encode()
            )
        )

    def cost(line):
        began = time.process_time()
        parse(line + b"\n")
        return time.process_time() - began

    worst = max(
        (min(cost(line(200_000)) for _ in range(2)) / (cost(line(50_000)) + 0.002), line(40))
        for line in lines
    )
    print(
        f"{len(lines)} kinds of line; at 4 times the length, the worst costs {worst[0]:.1f} times as "
        f"much: {worst[1][-60:]}"
    )
    if worst[0] > 8:
        sys.exit(1)


check_growth()
with tempfile.TemporaryDirectory() as corpus:
    for number, seed in enumerate(seeds()):
        Path(corpus, str(number)).write_bytes(seed)
    atheris.Setup(
        [sys.argv[0], corpus, "-max_total_time=60", "-timeout=5", "-artifact_prefix=build/", *sys.argv[1:]],
        parse,
    )
    atheris.Fuzz()
