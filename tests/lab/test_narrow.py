"""Narrow audit rules and eBPF leave out routine reads, and nothing that a link or `..` could hide."""

import re
from pathlib import Path

import pytest

from guest import developer, machine, running
from guest.developer import THIRD_PARTY
from guest.machine import HOME, fencekernel, json_lines, sh
from support.tailing import Tail

pytestmark = pytest.mark.slow
ROOT, LIB = Path("/srv/narrow"), Path("/usr/lib/narrow")
MANIFEST = f"""\
name: narrow
runtimes: [python]
capabilities:
  filesystem: {{read: ["./**"], write: ["./**", "{LIB}/writable"]}}
"""
# By name: a path, its flags, and the file behind it.
OPENS = {
    "library": (f"{LIB}/library", "O_RDONLY", None),
    "dots": (f"{LIB}/../../..{ROOT}/by-dots", "O_RDONLY", f"{ROOT}/by-dots"),
    "link": (f"{LIB}/link", "O_RDONLY", f"{ROOT}/by-link"),
    "linked folder": (f"{LIB}/folder/by-folder", "O_RDONLY", f"{ROOT}/by-folder"),
    "link with O_CREAT": (f"{LIB}/link-to-create", "O_CREAT", f"{ROOT}/by-create"),
    "the user's own": (f"{LIB}/own", "O_RDONLY", None),
    "read and write": (f"{LIB}/writable", "O_RDWR", None),
    "refused": ("/usr/share/narrow-refused", "O_RDONLY", None),
    "probe": (f"{HOME}/.aws/no-credentials", "O_RDONLY", None),
    "probe by dots": (f"{LIB}/../../..{HOME}/.kube/no-config", "O_RDONLY", f"{HOME}/.kube/no-config"),
}
SCRIPT = "import contextlib, os\n" + "".join(
    f"with contextlib.suppress(OSError): os.open({path!r}, os.{flags})\n" for path, flags, _ in OPENS.values()
)


@pytest.fixture(scope="module", autouse=True)
def project():
    machine.write_files(ROOT, {"manifest.yaml": MANIFEST, "opens.py": SCRIPT})
    sh("rm", "-rf", LIB)
    LIB.mkdir()
    # They are root's, so that only their place tells them from a library.
    for name in ("by-dots", "by-link", "by-folder", "by-create"):
        (ROOT / name).write_text("text")
    for path in (LIB / "library", LIB / "own", LIB / "writable", Path("/usr/share/narrow-refused")):
        path.write_text("text")
    sh("chown", "agent", LIB / "own")
    (LIB / "writable").chmod(0o666)
    for name, target in {"link": "by-link", "link-to-create": "by-create", "folder": ""}.items():
        (LIB / name).symlink_to(ROOT / target)
    machine.load_profile(ROOT / "manifest.yaml", "--workspace", ROOT, "--binary", "/usr/bin/python3")
    yield
    sh("auditctl", "-D")


def left_out(events):
    paths = {event.get("path") for event in events}
    return [name for name, (path, _, behind) in OPENS.items() if paths.isdisjoint({path, behind or path})]


def logged(folder, *options, before=""):
    rules = before + fencekernel("audit-rules", "--profile", "narrow", *options).stdout
    with machine.recording(folder / "audit.log", rules) as log:
        assert machine.run(["python3", "opens.py"], ROOT, "narrow").returncode == 0
        machine.run(["cat", LIB / "library"], ROOT)
    return json_lines(fencekernel("events", log))


def test_only_the_read_of_a_library_is_left_out_and_full_keeps_it(tmp_path):
    narrow, full = logged(tmp_path), logged(tmp_path, "--full")
    assert (left_out(narrow), left_out(full)) == (["library"], [])
    exits = [
        [event.get("narrow") for event in events if event["kind"] == "exit"] for events in (narrow, full)
    ]
    assert exits == [[True], [None]]


def test_the_operators_own_rules_still_log(tmp_path):
    events = logged(tmp_path, before=f"-w {LIB}/library -p r -k theirs\n")
    readers = [event["label"] for event in events if event.get("path") == f"{LIB}/library"]
    assert readers == ["narrow", "unconfined"]


def recorded(folder, manifest, argv, cwd, *options, **more):
    """Return a finished run, and its events."""
    done = running.run(manifest, argv, cwd, "--record", folder, *options, **more)
    assert done.returncode == 0
    return done, json_lines(fencekernel("report", folder, "--format", "events"))


def test_a_run_has_the_same_findings_with_full_and_says_which_it_had(tmp_path):
    (narrow, few), (full, every) = (
        recorded(tmp_path / name, MANIFEST, ["python3", "opens.py"], ROOT, *options)
        for name, options in (("narrow", ()), ("full", ["--full"]))
    )
    assert (left_out(few), left_out(every)) == (["library"], [])
    assert [done.report["sessions"][0]["logging"] for done in (narrow, full)] == ["narrow", "full"]
    assert "routine reads were not logged" in narrow.errors and "routine reads" not in full.errors
    found = [
        {(one["rule"], one["resource"], one["severity"]) for one in done.report["findings"]}
        for done in (narrow, full)
    ]
    assert found[0] == found[1] != set()
    assert narrow.report["gaps"] == [] and "fencekernel-narrow" not in sh("auditctl", "-l").stdout


def test_a_run_logs_everything_where_the_host_has_a_never_rule(tmp_path):
    machine.load_rules(f"-a never,exit -F dir={ROOT}\n")
    try:
        done, events = recorded(tmp_path / "kept", MANIFEST, ["python3", "opens.py"], ROOT)
    finally:
        sh("auditctl", "-D")
    assert (left_out(events), done.report["sessions"][0]["logging"]) == ([], "full")


def test_installing_again_changes_the_rules_and_uninstalling_keeps_a_longer_names():
    def rules(name):
        return [line for line in sh("auditctl", "-l").stdout.splitlines() if f"subj_role={name} " in line]

    install = ("compile-apparmor", ROOT / "manifest.yaml", "--user", "agent", "--install", "--name")
    for name in ("web", "web2"):
        fencekernel(*install, name, cwd=ROOT)
    longer = rules("web2")
    assert any("never" in line for line in rules("web"))
    fencekernel(*install, "web", "--full", cwd=ROOT)
    assert rules("web") and not any("never" in line for line in rules("web"))
    fencekernel("uninstall", "web")
    assert (rules("web"), rules("web2")) == ([], longer)
    fencekernel("uninstall", "web2")


@pytest.mark.parametrize(
    ("theirs", "is_narrow"),
    [
        (f"-w {LIB} -p r -k theirs", False),
        ("-a always,exit -F arch=b64 -S openat -F uid=1000", False),
        (f"-w {LIB} -p wa -k theirs", True),
        ("-w /etc/passwd -p r -k theirs", True),
        ("-a always,exit -F arch=b64 -S openat -F exit=-EACCES", True),
    ],
)
def test_an_installed_profile_leaves_out_nothing_that_the_hosts_rules_want(theirs, is_narrow):
    machine.load_rules(f"{theirs}\n")
    try:
        fencekernel(
            "compile-apparmor",
            ROOT / "manifest.yaml",
            "--user",
            "agent",
            "--install",
            "--name",
            "web",
            cwd=ROOT,
        )
        assert ("never" in sh("auditctl", "-l").stdout) == is_narrow
        fencekernel("uninstall", "web")
    finally:
        sh("auditctl", "-D")


def test_ebpf_counts_routine_reads_and_repeats_in_the_kernel():
    more = f"""
for _ in range(50):
    os.close(os.open("/etc/passwd", 0))
    os.close(os.open("opens.py", 0))
    with contextlib.suppress(OSError): os.open("{LIB}/missing", 0)
with contextlib.suppress(OSError): os.open("{LIB}/.env", 0)
"""
    with Tail("--source", "ebpf", "--profile", "narrow", "--format", "events") as tail:
        assert machine.run(["python3", "-c", SCRIPT + more], ROOT, "narrow").returncode == 0
        tail.wait_for(lambda: any(line.get("narrow") for line in tail.lines))
    paths = [line.get("path") for line in tail.lines]
    assert left_out(tail.lines) == ["library"]
    assert [paths.count(str(path)) for path in (ROOT / "opens.py", LIB / "missing", LIB / ".env")] == [
        50,
        0,
        1,
    ]
    routine, repeats = map(
        int, re.search(r"left out (\d+) routine opens and (\d+) repeats", tail.err).groups()
    )
    assert routine > 51 and 0 < paths.count("/etc/passwd") < 10 and paths.count("/etc/passwd") + repeats >= 50


BUILDS = {
    "install": (
        "true",
        "python3 -m venv --without-pip .venv && python3 -m pip --python .venv/bin/python install -q "
        "--no-compile --no-index /usr/share/python-wheels/*.whl",
        500,
    ),
    "c": (f"cp -r {THIRD_PARTY}/c/zlib/. .", "CFLAGS=-O0 ./configure --static >&2; make -j2 libz.a", 15),
}


@pytest.mark.parametrize("name", BUILDS)
def test_a_real_build_loses_no_record(name, tmp_path):
    unpack, build, least = BUILDS[name]
    manifest, folder = developer.manifest(), HOME / "code" / name
    developer.as_user(f"rm -rf {folder}; mkdir {folder}; cd {folder}; {unpack}")
    before = set(folder.rglob("*"))
    argv = ["bash", "-ec", build]
    done, events = recorded(tmp_path / "kept", manifest, argv, folder, "--trust", env=developer.VARIABLES)
    made = {str(path) for path in set(folder.rglob("*")) - before if path.is_file() and not path.is_symlink()}
    written = {event.get("target") or event.get("path") for event in events if event.get("access") != "read"}
    print(f"{name}: {len(events)} events, {len(made)} new files")
    assert len(made) >= least and made <= written
    assert [gap for gap in done.report["gaps"] if gap["kind"] != "path"] == []
