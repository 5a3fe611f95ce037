"""Rewrites every text form of audit records (syslog, dmesg, the journal's JSON) into auditd's raw one."""

import json
import re
from dataclasses import dataclass, field, replace

from fencekernel.model.errors import InputError
from fencekernel.model.gap import Gap
from fencekernel.telemetry.audit.files import Block

TYPE_NAMES = {
    1006: "LOGIN", 1107: "USER_AVC", 1121: "TRUSTED_APP", 1127: "SYSTEM_BOOT", 1128: "SYSTEM_SHUTDOWN",
    1130: "SERVICE_START", 1131: "SERVICE_STOP", 1200: "DAEMON_START", 1201: "DAEMON_END",
    1202: "DAEMON_ABORT", 1203: "DAEMON_CONFIG", 1205: "DAEMON_ROTATE", 1206: "DAEMON_RESUME",
    1300: "SYSCALL", 1302: "PATH", 1304: "SOCKETCALL", 1305: "CONFIG_CHANGE", 1306: "SOCKADDR", 1307: "CWD",
    1309: "EXECVE", 1318: "OBJ_PID", 1320: "EOE", 1326: "SECCOMP", 1327: "PROCTITLE", 1334: "BPF",
    1336: "URINGOP", 1337: "OPENAT2", 1400: "AVC", 1500: "APPARMOR", 1501: "APPARMOR_AUDIT",
    1502: "APPARMOR_ALLOWED", 1503: "APPARMOR_DENIED", 1504: "APPARMOR_HINT", 1505: "APPARMOR_STATUS",
    1506: "APPARMOR_ERROR",
}  # fmt: skip

STAMP = rb"\d{1,12}\.\d{1,9}:\d{1,10}"
_HEADER = re.compile(
    rb"(?:node=(?P<node>.{1,255}?) )?(?:type=(?P<type>[\w\[\]]{1,40}) +(?:msg=)?)?"
    rb"audit\((?P<stamp>" + STAMP + rb")\):? *(?:type=(?P<late_type>15\d\d) +)?"
)
_MAX_PREFIX_BYTES = 600
_DATE = (
    rb"(?:[A-Z][a-z]{2} [ \d]?\d \d\d:\d\d:\d\d(?:\.\d+)?(?:[+-]\d\d:\d\d)?"
    rb"|\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\w:.,+-]*)"
)
_UPTIME = rb"(?:\[[^\]\n]{1,40}\] *)"
# Only the kernel and the audit daemons may stand before a record: any program can log a look-alike.
_PREFIX = re.compile(
    rb"\s*(?:[\w./-]{1,200}:(?:\d{1,10}:)?)??(?:<\d{1,3}>(?:1 )?|kern *:\w+ *: |\d{1,3},\d+,\d+,[^;]{1,40};)?"
    rb"(?:(?:" + _DATE + rb"|" + _UPTIME + rb") ?(?:(?P<host>[\w.-]+) )??(?:\w+\.\w+:? )?)??"
    rb"(?:(?:kernel|audi[\w-]*)(?:\[\d+\])?(?::| [\d-]+ - -) *)?"
    + _UPTIME
    + rb"{0,2}(?:(?:audit|kernel): *)?"
)
_IGNORABLE = (
    rb"[ \t]*(?:\n|\Z)|----|time->|<no matches>|#|\$ |-- |```|\{"
    rb"|(?:\([\w.-]{1,40}\) )?\[?[\w.-]{1,64}@.{1,200}?[$#%] "
    rb"|(?:<\d{1,3}>(?:1 )?)?(?:" + _DATE + rb"|" + _UPTIME + rb")"
)
_UNEXPECTED_LINE = re.compile(rb"\n(?!" + _IGNORABLE + rb")")
_IGNORABLE_LINE = re.compile(_IGNORABLE)
_CANDIDATE = re.compile(rb"audit|AUDIT")
_RAW = re.compile(rb"type=[A-Z_][A-Z_0-9]{1,39} msg=audit\(" + STAMP + rb"\): ")
_KERNEL_LOSS = re.compile(
    rb"(?:audit: |kauditd_printk_skb: |audit_printk_skb: )"
    rb"(?:(\d{1,9}) callbacks suppressed|audit_lost=|backlog limit exceeded|kauditd \w+ queue overflow)"
)
_INTERPRETED = re.compile(
    rb"(?:node=.{1,255}? )?type=\w+ msg=audit\([^()]{6,30} \d\d:\d\d:\d\d\.\d+:\d+\) ?:"
)
_ENRICHED_SOCKET = re.compile(rb"saddr=(?:0100|0001)((?:[0-9A-F]{2}){1,126})\x1dSADDR=\{ \w+=\w+ path=@?")
_JOINED = re.compile(
    rb"\n((?:node=\S{1,255} )?)type=(?:SYSCALL|AVC|CONFIG_CHANGE|LOGIN) msg=audit\((%s)\):.*? msg=audit\(.*"
    % STAMP
)
_JOURNAL_TEXT = re.compile(rb" audit(?:\[\d+\])?: (?:SYSCALL arch=|AVC apparmor=)")


@dataclass
class Rewritten:
    """A block's records in raw form, and the gaps that were found in it."""

    lines: list[bytes] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    # The error to raise if the file turns out to have no usable record.
    format_error: InputError | None = None


def flatten_socket_names(data: bytes) -> bytes:
    """Replace the line breaks in Unix socket names with spaces.

    auditd's enriched format prints a name as it is, so any user could forge a record by connecting to a name
    that holds one. The kernel's hex copy of the name says which line breaks belong to it.
    """
    at = 0
    while (at := data.find(b"\x1dSADDR=", at + 1)) > 0:
        match = _ENRICHED_SOCKET.match(data, max(data.rfind(b"saddr=", max(at - 300, 0), at), 0))
        name = bytes.fromhex(match[1].decode()).lstrip(b"\0").partition(b"\0")[0] if match else b""
        if match and (b"\n" in name or b" type=" in name):
            # auditd may print less than the whole name.
            start = match.end()
            length = next(size for size in range(len(name), -1, -1) if data.startswith(name[:size], start))
            flat = name[:length].replace(b"\n", b" ").replace(b" type=", b"_type=")
            data = data[:start] + flat + data[start + length :]
    return data


def split_joined(data: bytes) -> bytes:
    """Put each record on a line of its own, where a collector such as Wazuh has joined an event's records.

    Only a line that begins with a record of the kernel's is split, and only at records of the same event. The
    kernel writes any value with a space in hex, so no text in one can pose as a record.
    """
    if data.count(b" msg=audit(") <= data.count(b"\n"):
        return data

    def split(line: re.Match[bytes]) -> bytes:
        start = rb" (?:%s)?(?=type=[\w\[\]]{1,40} msg=audit\(%s\):)" % (
            re.escape(line[1]),
            re.escape(line[2]),
        )
        return b"\n" + line[1] + re.sub(start, lambda _: b"\n" + line[1], line[0][1 + len(line[1]) :])

    return _JOINED.sub(split, data)


def rewrite(block: Block) -> Rewritten:
    """Return the records of `block` as raw lines. Only lines that mention audit cost more than a scan."""
    result = Rewritten()
    data, position, line_number = block.data, 0, block.line - 1
    first_unreadable, unreadable = None, 0
    while position < len(data):
        mention = _CANDIDATE.search(data, position)
        start = data.rfind(b"\n", position, mention.start()) if mention else len(data)
        if start > position:
            if stray := _UNEXPECTED_LINE.search(data, position, start):
                first_unreadable = first_unreadable or line_number + data.count(b"\n", position, stray.end())
                unreadable += len(_UNEXPECTED_LINE.findall(data, position, start))
            line_number += data.count(b"\n", position, start)
        if mention is None:
            break
        position = data.find(b"\n", start + 1)
        if position < 0:
            position = len(data)
        line_number += 1
        line = data[start + 1 : position]
        if _RAW.match(line):
            result.lines.append(line)
        elif not _rewrite_line(line, result, block.source, line_number):
            first_unreadable, unreadable = first_unreadable or line_number, unreadable + 1
    if unreadable:
        message = "lines that are not audit records were skipped"
        result.gaps.append(Gap("unreadable", message, unreadable, source=block.source, line=first_unreadable))
    if result.gaps and (before := block.lines_before()):
        result.gaps = [replace(gap, line=(gap.line or 0) + before) for gap in result.gaps]
    return result


def raw_line(node: bytes | None, record_type: bytes, stamp: bytes, body: bytes) -> bytes:
    digits = record_type.removeprefix(b"UNKNOWN[").removesuffix(b"]")
    if digits.isdigit():
        record_type = TYPE_NAMES.get(int(digits), f"UNKNOWN[{int(digits)}]").encode()
    prefix = b"node=%s " % node[:255] if node else b""
    return (b"%stype=%s msg=audit(%s): %s" % (prefix, record_type, stamp, body)).replace(b"\n", b" ")


def _rewrite_line(line: bytes, result: Rewritten, source: str, line_number: int) -> bool:
    """Return whether the line was understood, as a record or as something that belongs in such a file."""
    line = line.lstrip(b"\0").removeprefix(b"\xef\xbb\xbf")
    if line.startswith(b"{"):
        return _rewrite_journal_entry(line, result, source, line_number)
    if record := _find_record(line, None):
        result.lines.append(record)
        return True
    head = line[:_MAX_PREFIX_BYTES]
    if _INTERPRETED.match(head):
        message = "this is `ausearch -i` output, which has lost the time zone and the boundaries of arguments"
        hint = "run the same search without -i: ausearch --raw ... > audit.log"
    elif _JOURNAL_TEXT.search(head) or head.lstrip().startswith(b'"_AUDIT_ID" :'):
        message = "this form of the journal does not keep each record on a line with its event id"
        hint = "export it with: journalctl -o json --all _TRANSPORT=audit > audit.json"
    else:
        _note_loss(head, result, source, line_number)
        return _IGNORABLE_LINE.match(head) is not None
    result.format_error = InputError(message, source=source, line=line_number, hint=hint)
    return False


def _find_record(line: bytes, host: bytes | None) -> bytes | None:
    at = line.find(b"audit(", 0, _MAX_PREFIX_BYTES)
    if at < 0:
        return None
    start = min((found for key in (b"node=", b"type=") if (found := line.find(key, 0, at)) >= 0), default=at)
    header, prefix = _HEADER.match(line, start), _PREFIX.fullmatch(line, 0, start)
    if header is None or prefix is None:
        return None
    record_type = header["type"] or header["late_type"] or b"APPARMOR"
    node = header["node"] or prefix["host"] or host
    return raw_line(node, record_type, header["stamp"], line[header.end() :])


def _note_loss(message: bytes, result: Rewritten, source: str, line_number: int) -> None:
    if loss := _KERNEL_LOSS.search(message):
        text = (
            "the kernel says that it dropped audit records; run auditd, with a larger backlog (auditctl -b)"
        )
        result.gaps.append(Gap("lost", text, int(loss[1] or 1), source=source, line=line_number))


def _journal_bytes(value: object) -> bytes:
    """Return a journal field's bytes. One that is not clean text is written as a list of byte values."""
    if isinstance(value, list) and all(isinstance(byte, int) and 0 <= byte < 256 for byte in value):
        return bytes(value)
    return value.encode("utf-8", "backslashreplace") if isinstance(value, str) else b""


def _rewrite_journal_entry(line: bytes, result: Rewritten, source: str, line_number: int) -> bool:
    try:
        entry = json.loads(line.decode("utf-8", "replace"))
    except (ValueError, RecursionError):
        return False
    message, host = _journal_bytes(entry.get("MESSAGE")), _journal_bytes(entry.get("_HOSTNAME"))
    # journald sets the fields with an underscore itself; a sender cannot.
    transport = entry.get("_TRANSPORT")
    if transport == "kernel":
        if record := _find_record(message, host):
            result.lines.append(record)
        else:
            _note_loss(message, result, source, line_number)
    elif transport == "audit":
        keys = ("_AUDIT_TYPE", "_AUDIT_ID", "_SOURCE_REALTIME_TIMESTAMP")
        number, serial, micros = (_journal_bytes(entry.get(key))[:18] for key in keys)
        if not (number.isdigit() and serial.isdigit() and micros.isdigit()):
            return False
        if not message:
            text = "the journal left out long records; export it with journalctl --all"
            result.gaps.append(Gap("lost", text, source=source, line=line_number))
            return True
        name, _, body = message.partition(b" ")
        known = int(number) in TYPE_NAMES or not re.fullmatch(rb"(?!AUDIT\d)[A-Z_]{2,40}", name)
        stamp = b"%d.%03d:%s" % (*divmod(int(micros) // 1000, 1000), serial[:10])
        result.lines.append(raw_line(host, number if known else name, stamp, body))
    return True
