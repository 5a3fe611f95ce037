"""Sets a host up with the last release's package, upgrades it to the checkout's, and uses what was there.

The tests run in order. What the release is asked to do is spelled out here, and not read from the docs,
since the docs describe the checkout.
"""

import json
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from guest import machine, service
from guest.machine import HOME, fencekernel, sh
from guest.package import KEY, PROJECT, apt, package_file
from guest.service import CONFIG, SESSIONS
from support.tailing import wait_until

PROFILE = "upgraded"
MANIFEST = f"""\
schema: 1
name: {PROFILE}
runtimes: [python]
capabilities:
  filesystem: {{write: ["./**"]}}
  process: {{execute: [sh, cat]}}
"""
UNDECLARED = "/srv/undeclared/notes.txt"
CODE = Path("/usr/lib/python3/dist-packages/fencekernel")
PROFILE_FILE = Path(f"/etc/apparmor.d/fencekernel-{PROFILE}.profile")
POLICY_FILE = Path(f"/etc/fencekernel/installed/{PROFILE}.policy")
RULES_FILE = Path(f"/etc/audit/rules.d/90-fencekernel-{PROFILE}.rules")
AGENT_SETTINGS = HOME / ".claude/settings.json"
HOOK_RECORD = HOME / ".local/state/fencekernel/hooked"
PUBLIC_KEY = Path("/etc/fencekernel/evidence.key.pub")


@dataclass(frozen=True)
class Release:
    """What the host had just before the upgrade."""

    files: dict[Path, bytes]
    inodes: dict[Path, int]
    audit_rules: str
    service_pid: str
    recording: Path
    hook_record: bytes


def files_under(root):
    """Return the regular files under `root`, without Python's caches."""
    return [
        path
        for path in root.rglob("*")
        if path.is_file() and not path.is_symlink() and "__pycache__" not in path.parts
    ]


def read_under_profile(path):
    return machine.run(["/bin/sh", "-c", f"cat {path}"], PROJECT, PROFILE)


def call_hook(event, call_id=None, command=None):
    """Run the command in the agent's settings as Claude Code does. Return its decision, or None to allow."""
    (group,) = json.loads(AGENT_SETTINGS.read_text())["hooks"][event]
    (handler,) = group["hooks"]
    payload = {"hook_event_name": event, "session_id": HOOK_RECORD.name, "cwd": str(PROJECT)}
    if command:
        payload |= {"tool_name": "Bash", "tool_use_id": call_id, "tool_input": {"command": command}}
    done = sh(
        *("/bin/sh", "-c", handler["command"]),
        input=json.dumps(payload),
        cwd=PROJECT,
        env=machine.ENVIRONMENT,
        user=machine.AGENT.pw_uid,
        group=machine.AGENT.pw_gid,
        extra_groups=[],
    )
    return json.loads(done.stdout)["hookSpecificOutput"]["permissionDecision"] if done.stdout else None


def check_hook_allows_and_denies(prefix):
    assert call_hook("PreToolUse", f"{prefix}-allowed", "cat a.txt") is None
    assert call_hook("PostToolUse", f"{prefix}-allowed", "cat a.txt") is None
    assert call_hook("PreToolUse", f"{prefix}-denied", f"cat {KEY}") == "deny"


def json_of(*argv):
    return json.loads(fencekernel(*argv, "--format", "json").stdout)


def recording_of(process):
    """Wait until the service has recorded the session of `process` and closed it."""
    folder = wait_until(lambda: next(SESSIONS.glob(f"{PROFILE}-{process.pid}-*"), None), service.said)
    service.wait_for_recordings()
    return folder


@pytest.fixture(scope="module")
def release():
    assert shutil.which("fencekernel") is None
    apt("install", package_file("release"))
    machine.write_files(HOME, {".ssh/id_ed25519": "placeholder\n"})
    machine.write_files(Path(UNDECLARED).parent, {Path(UNDECLARED).name: "notes\n"})
    machine.write_files(PROJECT, {"a.txt": "a\n", "profile.yaml": MANIFEST, "hook.yaml": MANIFEST})
    options = ["--binary", "/usr/bin/python3", "--workspace", PROJECT, "--user", "agent", "--install"]
    fencekernel("compile-apparmor", PROJECT / "profile.yaml", *options)
    # From here on, only the installed policy can say what the manifest allowed.
    (PROJECT / "profile.yaml").unlink()
    options = ["--agent", "claude-code", "--manifest", PROJECT / "hook.yaml", "--user", "agent"]
    fencekernel("hook", "install", *options)
    CONFIG.write_text(CONFIG.read_text().replace("#ocsf_file", "ocsf_file"))
    sh("systemctl", "restart", "fencekernel")

    session = read_under_profile(f"a.txt {KEY}")
    assert (session.returncode, session.output.splitlines()[0]) == (1, "a")
    service.wait_for("finding", resource=KEY)
    recording = recording_of(session)
    check_hook_allows_and_denies("old")

    kept = [PROFILE_FILE, POLICY_FILE, RULES_FILE, AGENT_SETTINGS, CONFIG, PUBLIC_KEY]
    kept += [PUBLIC_KEY.with_suffix(""), *files_under(recording)]
    return Release(
        files={path: path.read_bytes() for path in kept},
        inodes={path: path.stat().st_ino for path in files_under(CODE)},
        audit_rules=sh("auditctl", "-l").stdout,
        service_pid=service.show("MainPID"),
        recording=recording,
        hook_record=(HOOK_RECORD / "0001.jsonl").read_bytes(),
    )


@pytest.fixture(scope="module", autouse=True)
def _upgraded(release):
    # A second link keeps each old inode in use, so that no new file can get its number.
    sh("cp", "--archive", "--link", CODE, "/var/tmp/release-code")
    # dpkg unpacks a package of the same version, where apt may say that there is nothing to do.
    # --force-confold keeps the edited settings, as an operator who takes the default answer does.
    sh("dpkg", "--force-confold", "--install", package_file("checkout"))


def test_the_new_files_replace_the_old(release, tmp_path):
    sh("dpkg-deb", "--extract", package_file("checkout"), tmp_path)
    packaged = {Path("/", path.relative_to(tmp_path)): path for path in files_under(tmp_path)}
    del packaged[CONFIG]
    assert [path for path, new in packaged.items() if path.read_bytes() != new.read_bytes()] == []
    assert set(files_under(CODE)) == {path for path in packaged if path.is_relative_to(CODE)}
    # New inodes show that the files were replaced, even where the two packages have the same contents.
    assert [path for path in files_under(CODE) if path.stat().st_ino == release.inodes.get(path)] == []


def test_settings_keys_rules_and_recordings_are_unchanged(release):
    assert {path: path.read_bytes() for path in release.files} == release.files
    assert f"subj_role={PROFILE}" in release.audit_rules
    assert sh("auditctl", "-l").stdout == release.audit_rules


def test_the_profile_still_enforces():
    allowed, refused = read_under_profile("a.txt"), read_under_profile(KEY)
    assert (allowed.returncode, allowed.output) == (0, "a\n")
    assert (refused.returncode, "placeholder" in refused.output) == (1, False)
    assert machine.run(["cat", KEY], PROJECT).output == "placeholder\n"


def test_the_service_restarts_with_the_old_settings_and_reports_against_the_old_policy(release):
    assert service.show("ActiveState") == "active", service.said()
    assert service.show("MainPID") not in (release.service_pid, "0")
    since = time.time()
    session = read_under_profile(UNDECLARED)
    assert session.returncode == 1
    finding = service.wait_for("finding", since, resource=UNDECLARED)
    assert finding["_pid"] != release.service_pid
    # Without a policy that it can read, the service gives no reason that mentions the manifest.
    assert any("manifest" in reason for reason in json.loads(finding["json"])["reasons"]), finding
    assert [gap for gap in service.entries("gap") if gap["kind"] == "manifest"] == []
    # Only the edited settings ask for this file.
    wait_until(lambda: UNDECLARED in Path("/var/log/fencekernel/findings.jsonl").read_text(), service.said)
    assert json_of("evidence", "verify", recording_of(session))["status"] == "intact"
    assert service.denials() == []


def test_the_old_hook_command_allows_denies_and_continues_its_record(release, tmp_path):
    check_hook_allows_and_denies("new")
    assert call_hook("SessionEnd") is None
    assert (HOOK_RECORD / "0001.jsonl").read_bytes().startswith(release.hook_record)
    (session,) = json_of("report", HOOK_RECORD)["sessions"]
    assert [(call["id"], call["status"]) for call in session["calls"]] == [
        ("old-allowed", "ok"),
        ("old-denied", "denied"),
        ("new-allowed", "ok"),
        ("new-denied", "denied"),
    ]
    # The hook signs nothing. Signing a copy lets `verify` check that the records form one chain.
    copy = shutil.copytree(HOOK_RECORD, tmp_path / HOOK_RECORD.name)
    fencekernel("evidence", "sign", copy, "--key", PUBLIC_KEY.with_suffix(""))
    assert [part["status"] for part in json_of("evidence", "verify", copy)["parts"]] == ["intact"]


def test_the_old_recording_verifies_and_reports(release):
    assert json_of("evidence", "verify", release.recording)["status"] == "intact"
    assert KEY in {finding["resource"] for finding in json_of("report", release.recording)["findings"]}


def test_uninstall_recognises_the_old_profile_and_the_old_hook():
    fencekernel("uninstall", PROFILE)
    assert [path for path in (PROFILE_FILE, POLICY_FILE, RULES_FILE) if path.exists()] == []
    assert list(Path("/etc/systemd/system").glob("*.service.d/fencekernel.conf")) == []
    assert PROFILE not in Path("/sys/kernel/security/apparmor/profiles").read_text().split()
    assert PROFILE not in sh("auditctl", "-l").stdout
    fencekernel("hook", "uninstall", "--agent", "claude-code", "--user", "agent")
    assert "hooks" not in json.loads(AGENT_SETTINGS.read_text())
