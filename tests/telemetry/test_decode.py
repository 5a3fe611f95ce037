import shutil
import subprocess
from dataclasses import replace

import pytest

from fencekernel.telemetry.audit import decode as decoding
from fencekernel.telemetry.audit.syscalls import ARCHITECTURES
from support import cli
from support.auditlog import Log, encoded

WHO = 'ppid=10 pid=11 auid=1000 uid=1000 ses=3 comm="t" exe="/bin/t"'


def syscall(number, *, arch="c000003e", result=0, a0="0", a1="0", a2="0", subj="", tail=""):
    outcome = f"success={'no' if result < 0 else 'yes'} exit={result}"
    return (
        "SYSCALL",
        f"arch={arch} syscall={number} {outcome} a0={a0} a1={a1} a2={a2} a3=0 items=1 {WHO}{subj} "
        f"key=(null){tail}",
    )


def path(name, role="NORMAL", item=0, key="nametype"):
    return (
        "PATH",
        f"item={item} name={encoded(name)} inode=5 dev=08:01 mode=0100644 ouid=0 ogid=0 rdev=00:00 "
        f"{key}={role}",
    )


CWD = ("CWD", f"cwd={encoded('/my work')}")
HERE = "ffffff9c"


@pytest.fixture
def decode(tmp_path):
    def decode(*records):
        log = Log()
        log.event(*records)
        (event,) = cli.run("events", log.save(tmp_path / "log")).lines
        return event

    return decode


def test_an_open_has_the_keys_of_the_contract(decode):
    assert decode(syscall(257, result=3, a0=HERE, subj=" subj=agent"), CWD, path("../a b/./c")) == {
        "id": "1800000000.004:101",
        "time": "2027-01-15T08:00:00.004Z",
        "kind": "open",
        "pid": 11,
        "ppid": 10,
        "uid": 1000,
        "ses": 3,
        "exe": "/bin/t",
        "comm": "t",
        "label": "agent",
        "cwd": "/my work",
        "syscall": "openat",
        "outcome": "ok",
        "path": "/a b/c",
        "access": "read",
    }


@pytest.mark.parametrize("separator", ["\x1d", " ", "#035", ""])
def test_the_enriched_tail_changes_nothing(decode, separator):
    tail = f'{separator}ARCH=x86_64 SYSCALL=open AUID="sam" UID="sam"'
    assert decode(syscall(2, subj=" subj=a", tail=tail), path("/x")) == decode(
        syscall(2, subj=" subj=a"), path("/x")
    )


@pytest.mark.parametrize(
    ("bodies", "argv", "complete"),
    [
        (['argc=3 a0="p" a1="4142" a2=6120C3A9'], ["p", "4142", "a é"], True),
        (['argc=4 a0="p" a2="x"'], ["p", "", "x", ""], True),
        (['argc=2 a0="p" a1=""'], ["p", ""], True),
        (['argc=2 a0="p" a1_len=6 a1[0]=61C3', " a1[1]=A9"], ["p", "aé"], True),
        ([' a1[1]="cd"', 'argc=2 a0="p" a1_len=4 a1[0]="ab"'], ["p", "abcd"], True),
        (["argc=1 a0=FF00FE"], ["\\xff\0\\xfe"], True),
        (
            ["argc=12 " + " ".join(f'a{n}="{n}"' for n in reversed(range(12)))],
            [str(n) for n in range(12)],
            True,
        ),
        (['argc=2 a0="p" a1_len=6 a1[0]="ab"', ' a1[2]="ef"'], ["p", "abef"], False),
        (['argc=2 a0="p" a1_len=7 a1[0]="ab"'], ["p", "ab"], False),
        (['argc=4 a0="p"', 'a3="z"'], ["p", "", "", "z"], False),
        (['argc=9999999 a0="p"'], ["p"], False),
    ],
)
def test_arguments(decode, bodies, argv, complete):
    event = decode(syscall(59), *(("EXECVE", body) for body in bodies))
    assert (event["argv"], event.get("argv_complete", True)) == (argv, complete)


@pytest.mark.parametrize(
    ("dirfd", "name", "expected"),
    [
        (HERE, "f", "/my work/f"),
        ("ffffffffffffff9c", "f", "/my work/f"),
        ("5", "/abs//f", "/abs/f"),
        ("5", "f", None),
    ],
)
def test_a_relative_name_is_joined_to_cwd_only_when_the_call_allows(decode, dirfd, name, expected):
    event = decode(syscall(257, a0=dirfd, a2="241"), CWD, path("/my work", "PARENT"), path(name, "CREATE", 1))
    assert (event["path"], event.get("path_resolved", True)) == (expected or name, bool(expected))


@pytest.mark.parametrize(
    ("records", "access"),
    [
        ([syscall(2, a1="2")], "read-write"),
        ([syscall(2, a1="200")], "read-write"),
        ([syscall(85, a1="1a4")], "write"),
        ([syscall(257, a2="200000")], None),
        ([syscall(437, a2="7ffc0001"), ("OPENAT2", "oflag=0101 mode=0644 resolve=0x0")], "write"),
        ([syscall(437, a2="7ffc0001")], None),
    ],
)
def test_access(decode, records, access):
    assert decode(*records, path("/f", key="objtype")).get("access") == access


@pytest.mark.parametrize("flags", ["0", "202", "10000", "200000"])
@pytest.mark.parametrize(
    ("result", "item"),
    [
        (3, "inode=5 dev=08:01 mode=040755 ouid=0 ogid=0 rdev=00:00 nametype=NORMAL"),
        (3, "inode=5 dev=08:01 mode=0100644 ouid=0 ogid=0 rdev=00:00 nametype=NORMAL"),
        (3, "inode=5 dev=08:01 mode=0100644 ouid=0 ogid=0 rdev=00:00 nametype=CREATE"),
        (-2, "nametype=UNKNOWN"),
    ],
)
@pytest.mark.parametrize("parents", [0, 1])
def test_the_short_way_for_plain_opens_agrees_with_the_long_way(flags, result, item, parents):
    log = Log()
    parent = (
        'item=0 name="../" inode=4 dev=08:01 mode=040755 ouid=0 ogid=0 rdev=00:00 nametype=PARENT cap_fp=0'
    )
    log.event(
        syscall(257, result=result, a0=HERE, a2=flags),
        ("CWD", 'cwd="/w"'),
        *[("PATH", parent)] * parents,
        ("PATH", f'item={parents} name="../a" {item} cap_fp=0'),
        ("PROCTITLE", "proctitle=41"),
    )
    in_order, backwards = (
        "".join(f"\n{line}" for line in lines).encode() for lines in (log.lines, log.lines[::-1])
    )
    assert decoding._PLAIN_OPEN.fullmatch(in_order, in_order.index(b"\ntype=CWD"))
    assert decoding.decode(in_order) == replace(decoding.decode(backwards), raw=in_order)


def test_rename_and_delete(decode):
    items = [
        path("/a/", "PARENT"),
        path("/", "PARENT", 1),
        path("old", "DELETE", 2),
        path("new", "DELETE", 3),
        path("new", "CREATE", 4),
    ]
    event = decode(syscall(316, a0=HERE, a2="7"), CWD, *items)
    assert (event["kind"], event["path"], event["target"], event["target_resolved"]) == (
        "rename",
        "/my work/old",
        "new",
        False,
    )
    event = decode(syscall(263, a0=HERE), CWD, path("/", "PARENT"), path("x", "DELETE", 1))
    assert (event["kind"], event["path"]) == ("delete", "/my work/x")


def test_a_fork_names_its_child_and_a_thread_is_no_fork(decode):
    assert decode(syscall(56, result=12, a0="1200011"))["child"] == 12
    assert decode(syscall(56, result=12, a0="3d0f00"))["kind"] == "other"
    assert decode(syscall(120, arch="80000016", result=12, a0="10000", a1="11"))["kind"] == "fork"


V6 = "20010DB8" + "00" * 11 + "07"


@pytest.mark.parametrize(
    ("saddr", "address"),
    [
        ("020001BBCB007105" + "00" * 8, "203.0.113.5:443"),
        (f"0A0001BB00000000{V6}00000000", "[2001:db8::7]:443"),
        (f"0A0001BB00000000{V6}", "[2001:db8::7]:443"),
        (f"0A0001BB00000000{V6}02000000", "[2001:db8::7%2]:443"),
        ("0A00005000000000" + "00" * 10 + "FFFFC0000201" + "00" * 4, "192.0.2.1:80"),
        ("01002F612E736F636B00DEAD", "unix:/a.sock"),
        ("010061", "unix:/my work/a"),
        ("010000610062", "unix:@a\\x00b"),
        ("0100", "unix:"),
        ("100000000700000000000000", "netlink:7"),
        ("0000" * 8, "unspec:"),
        ("020001", "malformed:020001"),
        ("02", "malformed:02"),
    ],
)
def test_socket_addresses(decode, saddr, address):
    assert decode(syscall(42), ("SOCKADDR", f"saddr={saddr}"), CWD)["address"] == address


@pytest.mark.parametrize(
    ("arch", "number", "a0", "family"),
    [
        ("40000003", 102, "3", "0200"),
        ("40000003", 362, "4", "0200"),
        ("c00000b7", 203, "4", "0200"),
        ("40000028", 283, "4", "0200"),
        ("c00000f3", 203, "4", "0200"),
        ("c0000015", 328, "4", "0200"),
        ("80000015", 328, "4", "0002"),
        ("80000016", 102, "3", "0002"),
        ("c000003e", 0x40000000 + 42, "4", "0200"),
    ],
)
def test_connect_on_each_architecture(decode, arch, number, a0, family):
    event = decode(
        syscall(number, arch=arch, a0=a0, result=-115), ("SOCKADDR", f"saddr={family}0050C0000201")
    )
    assert (event["kind"], event["address"], event["outcome"]) == ("connect", "192.0.2.1:80", "pending")


@pytest.mark.parametrize("architecture", ARCHITECTURES.values(), ids=lambda each: each.name)
def test_syscall_numbers_agree_with_ausyscall(architecture):
    tool = cli.need(shutil.which("ausyscall", path="/usr/bin:/usr/sbin"), "auditd")
    # riscv64 uses the generic table, as aarch64 does; older ausyscall lacks the name.
    name = {"riscv64": "aarch64", "ppc64le": "ppc64"}.get(architecture.name, architecture.name)
    rows = subprocess.run(
        [tool, name, "--dump"], capture_output=True, text=True, check=True
    ).stdout.splitlines()[1:]
    theirs = {int(number): word for number, word in map(str.split, rows)}
    ours = {number: word for number, word in architecture.syscalls.items() if number < 1000}
    assert ours == {number: theirs.get(number) for number in ours}


@pytest.mark.parametrize(
    ("subj", "extra", "label"),
    [
        ("=a", [], "a"),
        ("==a (enforce)", [], "a"),
        ("=/usr/sbin/x (complain)", [], "/usr/sbin/x"),
        ("=_unconfined", [], "unconfined"),
        ("=two words", [], "two words"),
        ("=a//&b", [], "a//&b"),
        ("=?", [], None),
        ("=?", [("UNKNOWN[1420]", "subj_apparmor=a")], "a"),
        ("=?", [("UNKNOWN[1425]", "subj_apparmor=a subj_smack=_")], "a"),
    ],
)
def test_every_form_of_subj(decode, subj, extra, label):
    assert decode(syscall(59, subj=f" subj{subj}"), *extra).get("label") == label


def avc(verdict, operation="open"):
    body = f'apparmor="{verdict}" operation="{operation}" profile="p" name="/real/k=v" pid=11 comm="t"'
    return "AVC", f'{body} requested_mask="r" denied_mask="r" fsuid=1000 ouid=0'


@pytest.mark.parametrize(
    ("records", "kind", "outcome", "where"),
    [
        ([avc("DENIED"), syscall(2, result=-13), path("/link")], "open", "denied", "/real/k=v"),
        ([path("/link"), syscall(2, result=-13), avc("DENIED")], "open", "denied", "/real/k=v"),
        ([avc("ALLOWED"), syscall(2), path("/link")], "open", "would-deny", "/real/k=v"),
        ([avc("DENIED")], "denial", "denied", "/real/k=v"),
        ([avc("DENIED", "file_inherit"), syscall(59), path("/bin/t")], "exec", "ok", "/bin/t"),
        ([syscall(2, result=-13), path("/link")], "open", "failed", "/link"),
        ([avc("STATUS", "profile_load")], "other", None, None),
        ([("AVC", 'avc:  denied  { read } for  pid=11 comm="t" name="x"')], "other", None, None),
    ],
)
def test_apparmor_records_join_their_syscall(decode, records, kind, outcome, where):
    event = decode(*records)
    assert (event["kind"], event.get("outcome"), event.get("path")) == (kind, outcome, where)


def test_text_in_a_user_record_never_poses_as_a_kernel_field(decode):
    forged = (
        'pid=1 ppid=2 ses=9 exe="/x" subj=p apparmor="DENIED" type=SYSCALL msg=audit(1.000:1): arch=c000003e'
    )
    event = decode(("USER_AVC", f"pid=50 uid=1000 auid=1000 ses=3 msg='{forged}'"))
    assert {key: event[key] for key in event.keys() - {"id", "time"}} == {
        "kind": "other",
        "pid": 50,
        "uid": 1000,
        "ses": 3,
        "record": "USER_AVC",
    }


def test_secrets_are_masked_unless_asked_for(tmp_path):
    log = Log()
    log.process().exec("tool", "--password", "hunter2")
    saved = log.save(tmp_path / "log")
    assert "hunter2" not in cli.run("events", saved).out
    assert "hunter2" in cli.run("events", saved, "--no-mask").out
