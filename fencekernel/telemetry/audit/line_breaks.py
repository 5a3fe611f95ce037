"""Makes each line of raw audit text one record, by removing false line breaks and adding lost ones."""

import re

STAMP = rb"\d{1,12}\.\d{1,9}:\d{1,10}"
_ENRICHED_SOCKET = re.compile(rb"saddr=(?:0100|0001)((?:[0-9A-F]{2}){1,126})\x1dSADDR=\{ \w+=\w+ path=@?")
# A collector joins only adjacent records, so where events interleave a line can begin with any of these.
# auditd prints a Unix socket's name as it is, so SOCKADDR counts only if its hex has no " type=".
_KERNEL_RECORD = (
    rb"SYSCALL|AVC|CONFIG_CHANGE|LOGIN|CWD|PATH|EXECVE|BPRM_FCAPS|OPENAT2|SOCKETCALL|OBJ_PID|PROCTITLE"
    rb"|MAC_TASK_CONTEXTS|SOCKADDR(?! \S+ saddr=\w*20747970653D)"
)
_JOINED = re.compile(
    rb"\n((?:node=\S{1,255} )?)type=(?:%s) msg=audit\((%s)\):.*? msg=audit\(.*" % (_KERNEL_RECORD, STAMP)
)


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
