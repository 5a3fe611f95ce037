"""Loads the BPF program with BCC, tells it what to watch, and reads its ring buffer."""

import ctypes
import importlib.util
import os
import struct
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fencekernel.model.errors import FencekernelError
from fencekernel.model.event import Event
from fencekernel.model.gap import Gap
from fencekernel.system.users import has_capability
from fencekernel.telemetry import procfs
from fencekernel.telemetry.ebpf.records import CONSTANTS, SHAPES, SYSCALLS, Counter, Decoder, ProcessPaths

SYSTEM_BCC = Path("/usr/lib/python3/dist-packages/bcc/__init__.py")
RING_BYTES = 16 << 20
MAX_ARGUMENT_BYTES = 256 << 10
MAX_WATCHED = 32_768
# Without it, nothing can be attached to a function's return.
_BTF_FILE = "/sys/kernel/btf/vmlinux"
_NAME_SIZE = 128
_RECORDS_PER_READ = 2048
WITHOUT_HOOKS = (
    "this kernel cannot probe security_file_open, so tracepoints are used: AppArmor's refusals show only as "
    "failed, with the name as given; io_uring's work is not seen; and a program can change a name or an "
    "address before it is read"
)
_CAP_SYS_ADMIN, _CAP_PERFMON, _CAP_BPF = 21, 38, 39


def missing_packages() -> list[str]:
    """Return what to install. BCC comes only from the distribution: PyPI's `bcc` is another project."""
    release = os.uname().release
    spec = importlib.util.find_spec("bcc")
    is_importable = spec and spec.origin and Path(spec.origin).with_name("libbcc.py").exists()
    packages = [] if SYSTEM_BCC.exists() or is_importable else ["python3-bpfcc"]
    headers = (f"/lib/modules/{release}/build", "/sys/kernel/kheaders.tar.xz", os.getenv("BCC_KERNEL_SOURCE"))
    if not any(path and os.path.exists(path) for path in headers):
        packages.append(f"linux-headers-{release}")
    return packages


def _import_bcc() -> Any:
    """Import the system's BCC. It is plain Python over a shared library, so a venv can load it."""
    spec = importlib.util.spec_from_file_location("bcc", SYSTEM_BCC) if SYSTEM_BCC.exists() else None
    if spec is None or spec.loader is None:
        return importlib.import_module("bcc")
    module = sys.modules["bcc"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _require_ready_host() -> None:
    if packages := missing_packages():
        hint = f"sudo apt install {' '.join(packages)}\nIt works in a venv too. PyPI's bcc is another project"
        raise FencekernelError(f"the eBPF source needs {' and '.join(packages)}", hint=hint)
    if os.uname().machine != "x86_64":
        raise FencekernelError("the eBPF source runs only on x86_64", hint="use --source netlink")
    if not (has_capability(_CAP_SYS_ADMIN) or all(map(has_capability, (_CAP_BPF, _CAP_PERFMON)))):
        hint = "run it with sudo, or use --source netlink"
        raise FencekernelError("the eBPF source needs CAP_BPF and CAP_PERFMON", hint=hint)
    if not procfs.sees_all_pids():
        raise FencekernelError("the eBPF source cannot run in a pid namespace", hint="run it on the host")


@contextmanager
def _compiler_output() -> Iterator[Any]:
    """Redirect descriptor 2 to a temporary file, since clang bypasses sys.stderr."""
    sys.stderr.flush()
    saved_stderr = os.dup(2)
    with tempfile.TemporaryFile() as output:
        os.dup2(output.fileno(), 2)
        try:
            yield output
        finally:
            os.dup2(saved_stderr, 2)
            os.close(saved_stderr)


def _starts_with(folder: str) -> str:
    """Return a C expression for whether `name` is below the folder. BPF has no strncmp before Linux 5.17."""
    return f"({' && '.join(f'name[{at}] == {byte}' for at, byte in enumerate(f'{folder}/'.encode()))})"


def _compile(bcc: Any, files: list[str], routine_folders: Sequence[str], *, follows_logs: bool) -> Any:
    constants = CONSTANTS | {
        "NARROW": int(bool(routine_folders)),
        "IN_ROUTINE_FOLDER": " || ".join(map(_starts_with, routine_folders)) or "false",
        "RING_PAGES": RING_BYTES // os.sysconf("SC_PAGE_SIZE"),
        "MAX_ARGUMENT_BYTES": MAX_ARGUMENT_BYTES,
        "MAX_WATCHED": MAX_WATCHED,
        "NAME_SIZE": _NAME_SIZE,
        "READER_PID": os.getpid(),
        "FOLLOWS_LOGS": int(follows_logs),
    }
    defines = "".join(f"\n#undef {name}\n#define {name} {value}" for name, value in constants.items())
    text = "".join(Path(__file__).with_name(name).read_text() for name in files)
    # The constants go after the includes, since the kernel's headers use some of the same names.
    text = text.replace("\n#define FIELD", f"{defines}\n#define FIELD")
    with _compiler_output() as output:
        try:
            # The headers of Linux 6.19 and later need the extensions, which BCC adds only from 0.37.
            return bcc.BPF(text=text.encode(), cflags=["-w", "-fms-extensions"])
        # BCC raises a plain Exception.
        except Exception as error:
            output.seek(0)
            last = output.read().decode(errors="replace").strip().splitlines()[-12:]
            hint = "\n".join([*last, "use --source netlink on this kernel"])
            raise FencekernelError(f"cannot load the BPF program: {error}", hint=hint) from None


def _process_paths(pid: int) -> ProcessPaths:
    return ProcessPaths(procfs.link(pid, "exe"), procfs.link(pid, "cwd"))


def _put(table: Any, key: bytes, value: bytes) -> None:
    def fitted(kind: Any, data: bytes) -> Any:
        size = ctypes.sizeof(kind)
        return kind.from_buffer_copy(data[:size].ljust(size, b"\0"))

    table[fitted(table.Key, key)] = fitted(table.Leaf, value)


class Probe:
    """The loaded BPF program, with the tables that select what it watches."""

    def __init__(self, routine_folders: Sequence[str], *, follows_logs: bool) -> None:
        """With no `routine_folders`, every open is sent."""
        _require_ready_host()
        bcc = _import_bcc()
        self._bpf: Any = None
        if os.path.exists(_BTF_FILE):
            with suppress(FencekernelError):
                self._bpf = _compile(
                    bcc, ["program.c", "hooks.c"], routine_folders, follows_logs=follows_logs
                )
        self.has_hooks = self._bpf is not None
        if not self.has_hooks:
            self._bpf = _compile(bcc, ["program.c"], routine_folders, follows_logs=follows_logs)
        self._decoder = Decoder(procfs.boot_time(), _process_paths)
        self._decoder.is_narrow = bool(routine_folders)
        self._records: list[bytes] = []
        self._lost, self.is_behind = 0, False
        self._bpf["records"].open_ring_buffer(self._receive)
        for number, name in SYSCALLS.items():
            # The hooks see what io_uring does, so its use is then no gap.
            if (shape := SHAPES.get(name)) and not (self.has_hooks and name == "io_uring_setup"):
                _put(self._bpf["shapes"], struct.pack("i", number), bytes(shape))

    def _label_number(self, label: str | None) -> int:
        labels = self._decoder.labels
        if label not in labels:
            labels.append(label)
        return labels.index(label)

    def watch_profile(self, name: str) -> None:
        _put(self._bpf["profiles"], name.encode(), struct.pack("H", self._label_number(name)))

    def watch_programs(self, names: Iterable[str]) -> None:
        for name in names:
            _put(self._bpf["agent_programs"], name.encode()[:15], b"\1")

    def watch_writers(self, path: str) -> None:
        """Watch any process that writes this file, or a file in this folder."""
        with suppress(OSError):
            if os.path.isdir(path):
                _put(self._bpf["log_folders"], struct.pack("Q", os.stat(path).st_ino), b"\1")
            else:
                _put(self._bpf["log_names"], os.fsencode(os.path.basename(path))[: _NAME_SIZE - 1], b"\1")

    def watch_process(self, pid: int, label: str | None) -> bool:
        """Watch a process, and return whether it was not watched before."""
        table = self._bpf["watched"]
        if table.Key(pid) in table:
            return False
        _put(table, struct.pack("I", pid), struct.pack("3H", 1, self._label_number(label), 0))
        # If it has just exited, its entry would apply to the next process with that pid.
        if not procfs.is_alive(pid):
            with suppress(KeyError):
                del table[table.Key(pid)]
        return True

    def count(self, counter: Counter) -> int:
        return int(self._bpf["counts"][counter.value].value)

    def _receive(self, _context: int, data: int, size: int) -> int:
        self._records.append(ctypes.string_at(data, size))
        # Under a flood the library would never return by itself.
        return -1 if len(self._records) >= _RECORDS_PER_READ else 0

    def read(self, *, final: bool = False) -> list[Event | Gap]:
        self._bpf.ring_buffer_consume()
        records, self._records = self._records, []
        self._decoder.boot_time = procfs.boot_time()
        items: list[Event | Gap] = [event for record in records for event in self._decoder.feed(record)]
        self.is_behind = len(records) >= _RECORDS_PER_READ
        # While behind, put off a small loss, since it came after what the ring still holds.
        # A large one is reported at once, since a flood may never end.
        tolerated = _RECORDS_PER_READ * 64
        if final or not self.is_behind:
            items += self._decoder.overdue(float("inf") if final else time.time())
            tolerated = 0
        if (lost := self.count(Counter.LOST) - self._lost) > tolerated:
            self._lost += lost
            self._decoder.forget_processes()
            items.append(Gap("lost", "the eBPF ring was full, and records were dropped", lost, time.time()))
        return items
