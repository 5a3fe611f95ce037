"""`compile-apparmor --install`, `uninstall` and `audit-rules` on a real host."""

import shlex
import struct
from pathlib import Path

import pytest

from guest import machine
from guest.machine import fencekernel, json_lines, sh

ROOT = Path("/srv/installed")


def install(name, *options, read="./**", **keywords):
    machine.write_files(ROOT, {"a.txt": "a\n"})
    Path("/run/m.yaml").write_text(f'name: {name}\ncapabilities: {{filesystem: {{read: "{read}"}}}}\n')
    arguments = [
        "/run/m.yaml",
        "--binary",
        "/usr/bin/cat",
        "--workspace",
        ROOT,
        "--user",
        "agent",
        "--install",
    ]
    return fencekernel("compile-apparmor", *arguments, *options, **keywords)


def host_state():
    folders = ("/etc/apparmor.d", "/etc/audit", "/etc/systemd/system", "/etc/fencekernel")
    paths = {path: path.is_file() and path.read_bytes() for top in folders for path in Path(top).rglob("*")}
    return (
        paths,
        sorted(Path("/sys/kernel/security/apparmor/profiles").read_text().split("\n")),
        sh("auditctl", "-l").stdout,
    )


def can_read(name):
    return machine.run(["/usr/bin/cat", "a.txt"], ROOT, name).returncode == 0


def test_install_confines_and_logs_and_uninstall_undoes_it(log):
    before = host_state()
    launch = shlex.split(install("reader").stdout)
    with machine.recording(log):
        assert machine.run([*launch, "a.txt"], ROOT).output == "a\n"
        assert machine.run([*launch, "/etc/hostname"], ROOT).returncode == 1
        machine.run(["/usr/bin/cat", "/etc/hosts"], ROOT)
    opens = {
        event.get("path"): event["outcome"]
        for event in json_lines(fencekernel("events", log, "--kind", "open"))
    }
    assert (opens[f"{ROOT}/a.txt"], opens["/etc/hostname"], opens.get("/etc/hosts")) == ("ok", "denied", None)

    rules = sh("auditctl", "-l").stdout
    install("reader", read="./other/**")
    assert not can_read("reader")
    assert sh("auditctl", "-l").stdout == rules

    waiting = machine.start(["sh", "-c", "sleep 600 | exec aa-exec -p reader -- /usr/bin/cat"], ROOT)
    refused = fencekernel("uninstall", "reader", check=False)
    sh("pkill", "-P", waiting.pid)
    machine.finish(waiting)
    assert (refused.returncode, "unconfine" in refused.stderr) == (1, True)
    fencekernel("uninstall", "reader")
    assert host_state() == before


def test_a_profile_that_is_not_ours_is_never_replaced():
    sh("apparmor_parser", "--replace", input="profile theirs { /** r, }")
    before = host_state()
    assert install("theirs", check=False).returncode == 2
    assert fencekernel("uninstall", "theirs", check=False).returncode == 2
    assert host_state() == before


@pytest.mark.parametrize("installed_before", [False, True])
def test_a_failure_half_way_leaves_the_host_as_it_was(installed_before):
    if installed_before:
        install("halfway")
    before = host_state()
    # Reloading systemd is the last step, so by then every other one has to be undone.
    sh("mount", "--bind", "/usr/bin/false", "/usr/bin/systemctl")
    try:
        result = install("halfway", read="./other/**", check=False)
    finally:
        sh("umount", "/usr/bin/systemctl")
    assert (result.returncode, "systemctl failed" in result.stderr) == (1, True)
    assert host_state() == before
    if installed_before:
        assert can_read("halfway")
        fencekernel("uninstall", "halfway")


def i386_program(path):
    """A 32-bit program that opens /etc/hostname, connects through socketcall, and exits."""
    base, code_at, data_at = 0x8048000, 0x54, 0x100
    name, address, arguments = (base + data_at + offset for offset in (0, 16, 32))

    def call(number, first, second):
        return struct.pack("<BIBIBI", 0xB8, number, 0xBB, first, 0xB9, second) + b"\xcd\x80"

    code = call(5, name, 0) + call(359, 2, 1) + call(102, 3, arguments) + call(252, 0, 0)
    data = b"/etc/hostname".ljust(16, b"\0") + bytes([2, 0, 0, 9, 127, 0, 0, 1]).ljust(16, b"\0")
    data += struct.pack("<3I", 4, address, 16)
    header = b"\x7fELF\1\1\1".ljust(16, b"\0") + struct.pack(
        "<2H5I6H", 2, 3, 1, base + code_at, 52, 0, 0, 52, 32, 1, 0, 0, 0
    )
    header += struct.pack("<8I", 1, 0, base, base, data_at + len(data), data_at + len(data), 5, 0x1000)
    path.write_bytes((header + code).ljust(data_at, b"\0") + data)
    path.chmod(0o755)
    return path


ACTS = r"""
import ctypes, os, socket, struct, subprocess
libc = ctypes.CDLL(None)
open("old name", "w").close(); os.rename("old name", "néw"); os.link("néw", "hard"); os.symlink("néw", "soft")
os.unlink("hard")
libc.syscall(437, -100, b"soft", struct.pack("3Q", os.O_RDWR, 0, 0), 24)
os.open("a.txt", os.O_RDONLY, dir_fd=os.open(".", os.O_RDONLY))
libc.syscall(425, 1, ctypes.create_string_buffer(120))
for family, address in ((10, ("::1", 9)), (10, ("::ffff:127.0.0.2", 9)), (1, "\0lab")):
    socket.socket(family).connect_ex(address)
socket.socket(1).connect_ex("x\ntype=SYSCALL msg=audit(1.000:1): arch=c000003e syscall=59 pid=4242 key=k\n")
socket.socket(1).connect_ex("\0y }\r\ntype=SYSTEM_BOOT msg=audit(1.000:1): pid=1\n")
subprocess.run(["true", "", "x" * 20000, "two words"]); subprocess.run(["./i386"])
"""


@pytest.mark.parametrize("scope", [["--user", "agent"], ["--host"]], ids=["user", "host"])
def test_audit_rules_load_and_their_events_decode(scope, log):
    root = machine.write_files(f"/srv/rules{scope[0]}", {"a.txt": ""})
    i386_program(root / "i386")
    with machine.recording(log, fencekernel("audit-rules", *scope).stdout):
        done = machine.run(["python3", "-I", "-c", ACTS], root)
    assert done.returncode == 0, done.output
    result = fencekernel("events", log)
    events = [event for event in json_lines(result) if event.get("ses") == done.ses]
    for wanted in [
        {"kind": "open", "path": f"{root}/old name", "access": "write", "created": True},
        {"kind": "rename", "path": f"{root}/old name", "target": f"{root}/néw"},
        {"kind": "link", "path": f"{root}/néw", "target": f"{root}/hard"},
        {"kind": "link", "path": "néw", "target": f"{root}/soft"},
        {"kind": "delete", "path": f"{root}/hard"},
        {"kind": "open", "syscall": "openat2", "path": f"{root}/soft", "access": "read-write"},
        {"kind": "open", "path": "a.txt", "path_resolved": False},
        {"kind": "connect", "address": "[::1]:9", "outcome": "failed"},
        {"kind": "connect", "address": "127.0.0.2:9"},
        {"kind": "connect", "address": "unix:@lab"},
        {"kind": "exec", "argv": ["true", "", "x" * 20000, "two words"]},
        {"kind": "fork", "pid": done.pid},
        {"kind": "exit", "pid": done.pid},
        {"kind": "open", "comm": "i386", "path": "/etc/hostname"},
        {"kind": "connect", "comm": "i386", "address": "127.0.0.1:9"},
    ]:
        assert any(wanted.items() <= event.items() for event in events), wanted
    assert "io_uring" in result.stderr
    assert "1.000:1" not in {event["id"] for event in json_lines(result)}, "a socket's name posed as a record"


@pytest.mark.slow
def test_install_for_the_reboot_that_ends_this_run():
    """`install_second_boot.py` has the other half. The files must bring the flushed rules back."""
    install("lasting")
    assert can_read("lasting")
    sh("auditctl", "-D")
    Path("/mnt/reboot").touch()
