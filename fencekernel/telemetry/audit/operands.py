"""Fills in what a syscall acted on, from the records that follow it: paths, arguments, an address."""

import re
from binascii import unhexlify
from functools import lru_cache

from fencekernel.model.event import Access, Event
from fencekernel.model.paths import normalise
from fencekernel.telemetry.audit import fields
from fencekernel.telemetry.audit.sockaddr import format_address
from fencekernel.telemetry.audit.syscalls import UNKNOWN_ARCHITECTURE, Architecture
from fencekernel.text.display import from_bytes

# Each pattern starts at a line's own header, so text inside another record never matches.
_HEAD = rb"\ntype=%s msg=audit\([\d.:]*\): *"
_STRING = rb'("[^"\n]*"|[0-9A-Fa-f]+(?![0-9A-Za-z])|\(null\))'
_CWD = re.compile(_HEAD % b"CWD" + rb"cwd=" + _STRING)
_PATH = re.compile(
    _HEAD % b"PATH"
    + rb"item=(\d{1,6}) name="
    + _STRING
    + rb"(?: inode=\d+ dev=[\w:]+ mode=(\d+))?"
    + rb'(?:(?: (?:ouid|ogid|rdev|obj)=[^ \n]*){0,4} (?:name|obj)type="?([A-Z]))?'
)
_INODE = re.compile(_HEAD % b"PATH" + rb"item=\d+ name=" + _STRING + rb" inode=(\d+) dev=([\w:]+) ")
_EXECVE = re.compile(_HEAD % b"EXECVE" + rb"(.*)")
_ARGUMENT = re.compile(rb'(?<![^ ])a(\d{1,7})(?:\[(\d{1,6})\]|(_len))?=("[^"]*"|[^ ]*)')
_ARGC = re.compile(rb"argc=(\d{1,7})\b")
_SOCKADDR = re.compile(_HEAD % b"SOCKADDR" + rb"saddr=((?:[0-9A-Fa-f]{2}){0,128})")
_OPENAT2 = re.compile(_HEAD % b"OPENAT2" + rb"oflag=([0-7]{1,24}) ")
_OBJ_PID = re.compile(_HEAD % b"OBJ_PID" + rb"opid=(\d{1,10}) ")

AT_FDCWD = 0xFFFFFF9C
UNKNOWN_DIRECTORY = -1
O_TRUNC, O_CLOEXEC, O_PATH = 0x200, 0x80000, 0x200000
_ACCESS: tuple[Access, ...] = ("read", "write", "read-write", "read-write")
# Linux allows far fewer arguments than this; a larger argc is not worth a list of blanks.
_MAX_MISSING_ARGUMENTS = 4096

# A PATH record: item number, name, mode, and the first letter of its nametype.
PathRecord = tuple[bytes, bytes, bytes, bytes]


def working_directory(text: bytes) -> bytes | None:
    match = _CWD.search(text)
    return match[1] if match else None


def device_and_inode(event: Event) -> tuple[bytes, bytes] | None:
    """Return those of the event's last PATH record. Few events need them, so they are not decoded before."""
    found = _INODE.findall(re.sub(rb"\nnode=\S+ ", b"\n", event.raw))
    return (found[-1][2], found[-1][1]) if found else None


def _locate(name: bytes, cwd: str | None) -> tuple[str | None, bool]:
    path = fields.string(name)
    if path is None:
        return None, True
    if path[:1] == "/":
        return normalise(path), True
    if cwd and cwd[0] == "/" and path:
        return normalise(f"{cwd}/{path}"), True
    return path, False


locate_short = lru_cache(maxsize=8192)(_locate)


def _set_path(event: Event, name: bytes, dirfd: int) -> None:
    locate = locate_short if len(name) < 256 else _locate
    event.path, event.path_resolved = locate(name, event.cwd if dirfd == AT_FDCWD else None)
    if not event.path_resolved and dirfd not in (AT_FDCWD, UNKNOWN_DIRECTORY):
        event.dirfd = dirfd


def _items(text: bytes) -> list[PathRecord]:
    items: list[PathRecord] = _PATH.findall(text)
    if len(items) > 1:
        items.sort(key=lambda item: int(item[0]))
    return items


def read_file(event: Event, text: bytes, dirfd: int) -> None:
    """Set the path of a call that names one file."""
    items = _items(text)
    for _, name, mode, role in items:
        # Kernels with no nametype list the parent first, ending in a slash.
        if role == b"P" or name == b"(null)" or (not role and name.endswith(b'/"') and name != items[-1][1]):
            continue
        _set_path(event, name, dirfd)
        event.created = role == b"C" and event.outcome == "ok"
        event.directory = mode.startswith(b"04") and len(mode) == 6
        return
    if items and items[0][3] == b"P" and dirfd == AT_FDCWD:
        # A create that failed early logs only the directory.
        _set_path(event, items[0][1], dirfd)
        if event.path:
            event.path, event.path_resolved = event.path.rstrip("/") + "/", False


def read_open(event: Event, text: bytes, dirfd: int, flags: int | None, architecture: Architecture) -> None:
    read_file(event, text, dirfd)
    if flags is None and (openat2 := _OPENAT2.search(text)):
        flags = int(openat2[1], 8)
    if flags is not None:
        read_flags(event, flags, architecture)


def read_flags(event: Event, flags: int, architecture: Architecture) -> None:
    event.flags = flags
    if flags & architecture.o_directory:
        event.directory = True
    if not flags & O_PATH:
        access = _ACCESS[flags & 3]
        event.access = "read-write" if access == "read" and (flags & O_TRUNC or event.created) else access


def read_two_files(event: Event, text: bytes, old_dirfd: int, new_dirfd: int) -> None:
    """Set the existing path and the new one, for a rename or a link."""
    named = [item for item in _items(text) if item[3] != b"P" and item[1] != b"(null)"]
    old = next((item for item in named if item[3] != b"C"), None)
    others = [item for item in named if item is not old]
    if old:
        _set_path(event, old[1], old_dirfd)
        event.directory = old[2].startswith(b"04") and len(old[2]) == 6
        # An exchange creates both names.
        others = [item for item in others if item[1] != old[1]] or others
    if others:
        new = next((item for item in others if item[3] == b"C"), others[-1])
        event.target, event.target_resolved = _locate(new[1], event.cwd if new_dirfd == AT_FDCWD else None)
        if not event.target_resolved and new_dirfd not in (AT_FDCWD, UNKNOWN_DIRECTORY):
            event.target_dirfd = new_dirfd


def read_argv(event: Event, text: bytes) -> None:
    bodies = _EXECVE.findall(text)
    if not bodies:
        event.argv_complete = event.outcome != "ok"
        return
    if len(bodies) == 1 and (whole := _whole_argv(bodies[0])):
        event.argv = whole
        return
    argc = None
    pieces: dict[int, dict[int, bytes]] = {}
    lengths: dict[int, int] = {}
    for body in bodies:
        if count := _ARGC.match(body):
            argc = int(count[1])
        for index, piece, is_length, value in _ARGUMENT.findall(body):
            if is_length:
                lengths[int(index)] = fields.number(value) or 0
            else:
                pieces.setdefault(int(index), {})[int(piece or 0)] = fields.string_bytes(value)
    last = max(pieces, default=-1) + 1
    total = max(argc or 0, last)
    # Old kernels leave out empty arguments. With several records, a hole may be a lost one instead.
    complete = argc is not None and (len(pieces) == total or (len(bodies) == 1 and len(bodies[0]) < 7000))
    indices = range(total) if total - len(pieces) <= _MAX_MISSING_ARGUMENTS else None
    if argc is not None and len(pieces) < total and len(bodies) > 1 and last == total:
        complete = not _may_hide_a_record(bodies, pieces)
    argv = []
    for index in indices or sorted(pieces):
        parts = pieces.get(index, {})
        argument = b"".join(parts[piece] for piece in sorted(parts))
        if parts and (max(parts) >= len(parts) or _is_truncated(argument, lengths.get(index, 0))):
            complete = False
        argv.append(from_bytes(argument))
    if not complete:
        del argv[last:]
    event.argv, event.argv_complete = argv, complete and indices is not None


def _whole_argv(body: bytes) -> list[str] | None:
    """Return the arguments if this one record has them all, in order and in one piece each, as most do."""
    count, found = _ARGC.match(body), _ARGUMENT.findall(body)
    if not count or int(count[1]) != len(found):
        return None
    argv = [
        from_bytes(fields.string_bytes(value))
        for expected, (index, piece, is_length, value) in enumerate(found)
        if int(index) == expected and not (piece or is_length)
    ]
    return argv if len(argv) == len(found) else None


def _may_hide_a_record(bodies: list[bytes], pieces: dict[int, dict[int, bytes]]) -> bool:
    """Return whether an argument is missing just where one record ends and the next begins."""
    starts = (int(first[1]) for body in bodies if (first := _ARGUMENT.search(body)) and not first[2])
    return any(start > 0 and start - 1 not in pieces for start in starts)


def _is_truncated(argument: bytes, stated: int) -> bool:
    """Return whether `argument` is shorter than its `aN_len` states."""
    # `aN_len` counts bytes or hex digits, and some kernels double it again for each full record.
    if not argument:
        return stated > 0
    multiple, rest = divmod(stated, len(argument))
    return stated > len(argument) and bool(rest or multiple & (multiple - 1))


def read_address(event: Event, text: bytes, architecture: Architecture) -> None:
    if match := _SOCKADDR.search(text):
        order = None if architecture is UNKNOWN_ARCHITECTURE else architecture.byte_order
        event.address = absolute_address(format_address(unhexlify(match[1]), order), event.cwd)


def absolute_address(address: str, cwd: str | None) -> str:
    """Make a Unix socket's path absolute."""
    name = address.removeprefix("unix:")
    if name != address and name and name[0] != "@" and (name[0] == "/" or cwd):
        return "unix:" + normalise(name if name[0] == "/" else f"{cwd}/{name}")
    return address


def read_peer(event: Event, text: bytes, argument: int) -> None:
    if match := _OBJ_PID.search(text):
        event.peer_pid = int(match[1])
    elif 0 < argument < 1 << 22:
        event.peer_pid = argument
