"""Grants and `approve`, for runs and for installed profiles, from the installed package."""

import json
import shlex
import time
from contextlib import closing

import pytest

from guest import launcher, machine, running, service, web
from guest.launcher import ONLINE, Approver, command, confined_shell, project
from guest.machine import HOME, sh
from support.tailing import wait_until

READ, FETCH = "cat /srv/other/plan.txt", f"curl -sSf http://{web.HOST}/hello.txt"
KEY = HOME / ".ssh/id_ed25519"


@pytest.fixture(autouse=True)
def _installed():
    launcher.install()
    web.serve()
    running.fresh("other", {"plan.txt": "plan\n", "more.txt": "more\n"})
    machine.write_files(HOME, {".ssh/id_ed25519": "placeholder\n", ".ssh/id_rsa": "placeholder\n"})
    sh("rm", "-rf", HOME / ".config/fencekernel")


def allow(*words, **options):
    done = command("allow", *words, **options)
    assert done.returncode == 0, done.errors
    return done.output.strip()


def hook(shell, tool, given, event="PreToolUse", **more):
    payload = {"hook_event_name": event, "session_id": "s", "tool_name": tool, "tool_input": given, **more}
    return shell.run(f"echo {shlex.quote(json.dumps(payload))} | fencekernel hook --manifest manifest.yaml")[
        1
    ].strip()


def test_grants_come_and_go_and_events_are_judged_by_the_policy_of_their_time():
    root, began = project(ONLINE.replace("python,", "git,")), time.time()
    acts = (READ, "echo new > /srv/other/new.txt", "strace -V", FETCH)
    with confined_shell(root, "--report", "report.json") as shell:
        assert [shell.can(act) for act in acts] == [False] * 4
        assert f"fencekernel allow {shell.id} connect {web.HOST}" in shell.run(FETCH.replace("-sSf", "-s"))[1]
        folder = allow("widget", "write", "other", "--reason", "shared notes", cwd="/srv")
        program = command("policy", "allow", shell.id, "exec", "strace").output.strip()
        host = allow(shell.id, "connect", f"https://{web.HOST}/page")
        assert [shell.can(act) for act in acts] == [True] * 4
        assert shell.can("cat /srv/other/more.txt; cd /srv/other && git init -q repo; s=$?; cd -; (exit $s)")
        listed = launcher.listed("grants")
        assert [(one["id"], one["target"], one["by"]) for one in listed] == [
            (folder, "/srv/other/**", "agent"),
            (program, "strace", "agent"),
            (host, web.HOST, "agent"),
        ]
        for grant in (folder, host):
            assert command("revoke", grant).returncode == 0
        assert [shell.can(act) for act in acts] == [False, False, True, False]
        assert [one["status"] for one in launcher.listed("grants", "--all")] == [
            "revoked",
            "active",
            "revoked",
        ]
    own = json.loads((root / "report.json").read_text())
    stored = json.loads(
        machine.fencekernel("report", launcher.recording_of(shell.id), "--format", "json").stdout
    )
    for report in (own, stored):
        changes = [
            (one["grant"]["id"], one["grant"]["status"]) for one in report["sessions"][0]["policy_changes"]
        ]
        assert changes == [
            (folder, "active"),
            (program, "active"),
            (host, "active"),
            (folder, "revoked"),
            (host, "revoked"),
        ]
        # What went through under a grant is no finding, although the manifest never allowed it.
        assert [
            one
            for one in report["findings"]
            if not one["action"].startswith("tried") and one["severity"] != "info"
        ] == []
        assert {(one["outcome"], one["host"]) for one in report["requests"]} == {
            ("ok", web.HOST),
            ("denied", web.HOST),
        }
    assert service.wait_for("grant", began, grant=folder, status="active")["reason"] == "shared notes"


def test_expiry_needs_no_command_and_cuts_an_open_connection():
    (web.ROOT / "large").write_bytes(bytes(64 << 20))
    with confined_shell(project(ONLINE)) as shell:
        allow(shell.id, "read", "/srv/other", "--ttl", "40s")
        allow(shell.id, "connect", web.HOST, "--ttl", "40s")
        ends = time.time() + 40
        assert shell.can(READ) and shell.can(FETCH)
        status, _ = shell.run(f"curl -sS --limit-rate 300k -o /dev/null https://{web.HOST}/large")
        assert status in (18, 56) and ends - 20 < time.time() < ends + 60
        assert not shell.can(READ) and not shell.can(FETCH)
        assert [one["status"] for one in launcher.listed("grants", "--all")] == ["expired"] * 2


def test_only_root_lifts_a_protection_with_trust_for_one_file():
    with confined_shell(project(ONLINE)) as shell:
        for words, user in (
            ([KEY], "agent"),
            ([KEY, "--trust"], "agent"),
            ([KEY], "root"),
            ([KEY.parent, "--trust"], "root"),
        ):
            done = command("allow", shell.id, "read", *words, user=user)
            assert done.returncode == 2 and "only root can lift" in done.errors
        allow(shell.id, "read", HOME)
        assert not shell.can(f"cat {KEY}")
        grant = allow(shell.id, "read", KEY, "--trust", user="root")
        assert (
            shell.can(f"cat {KEY}") and not shell.can("cat ~/.ssh/id_rsa") and not shell.can(f"echo >> {KEY}")
        )
        assert command("revoke", grant).returncode == 0 and not shell.can(f"cat {KEY}")


def test_the_hook_and_guard_agree_with_the_kernel_after_an_edit_and_a_grant():
    root = project(ONLINE)
    check = "Guard('manifest.yaml').check('read', '/srv/other/plan.txt')"
    guard = f'python3 -c "import fencekernel; exit(not fencekernel.{check})"'
    with confined_shell(root) as shell:
        (root / "manifest.yaml").write_text(ONLINE.replace("{write", '{read: ["/srv/other/**"], write'))

        def answers():
            return (
                shell.can(READ),
                hook(shell, "Read", {"file_path": "/srv/other/plan.txt"}) == "",
                shell.can(guard),
            )

        assert answers() == (False, False, False)
        told = hook(shell, "Bash", {"command": "make"}, "PostToolUseFailure", error=shell.run(READ)[1])
        assert (
            f"fencekernel allow {shell.id} read /srv/other/plan.txt"
            in json.loads(told)["hookSpecificOutput"]["additionalContext"]
        )
        grant = allow(shell.id, "read", "/srv/other")
        assert answers() == (True, True, True)
        command("revoke", grant)
        assert answers() == (False, False, False)


def test_the_mcp_proxy_holds_a_call_until_it_is_approved():
    server = """
import json, sys
for call in map(json.loads, sys.stdin):
    content = [{"type": "text", "text": open(call["params"]["arguments"]["path"]).read()}]
    print(json.dumps({"jsonrpc": "2.0", "id": call["id"], "result": {"content": content}}), flush=True)
"""
    root = project(
        ONLINE, {"server.py": server, "map.yaml": "tools:\n  show: {kind: fs_read, resource_arg: path}\n"}
    )
    call = {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": "show", "arguments": {"path": "/srv/other/plan.txt"}},
    }
    line = f"echo '{json.dumps(call)}' | fencekernel mcp-proxy --manifest manifest.yaml"
    line += " --tool-map map.yaml -- python3 server.py"
    with confined_shell(root) as shell:
        assert "You can ask the user" in shell.run(line)[1]
        with closing(Approver()) as approver:
            shell.send(line)
            time.sleep(15)
            approver.request("read /srv/other/plan.txt")
            approver.answer("r", "Granted")
            assert '"text": "plan\\n"' in shell.result()[1]


def test_each_answer_of_approve():
    root = project(ONLINE)
    assert command("accept", cwd=root).returncode == 0
    with closing(Approver()) as approver, confined_shell(root) as shell:
        approver.read_for(3)
        shell.send(FETCH)
        shown = approver.request(f"connect to {web.HOST}")
        assert "curl-sSf" in shown and "itwaitsupto" in shown
        approver.answer("o", "for one use")
        assert shell.result() == (0, "hello\n\n")
        shell.send(FETCH)
        approver.request(f"connect to {web.HOST}")
        approver.answer("n", "Rejected")
        assert shell.result()[0] == 22

        assert not shell.can(READ)
        assert "cat/srv/other/plan.txt" in approver.request("read /srv/other/plan.txt")
        approver.answer("once", "for one use")
        assert not shell.can("test -r /srv/other/more.txt && cat /srv/other/more.txt") and shell.can(READ)
        wait_until(lambda: not launcher.listed("grants"), seconds=60)
        approver.request("read /srv/other/")
        approver.answer("t 90m", "for 1h30m")
        assert shell.can("cat /srv/other/*")

        assert not shell.can("for n in $(seq 300); do cat /etc/fstab; done 2>/dev/null")
        approver.request("read /etc/fstab")
        approver.answer("a", 'read: ["/etc/fstab"]')
        approver.answer("y", "Wrote")
        assert shell.can("cat /etc/fstab")
        assert command("run", "--trust", "--", "cat", "/etc/fstab", cwd=root).returncode == 0

        assert not shell.can("cat /etc/hostname")
        approver.request("read /etc/hostname")
        approver.answer("v", "for good")
        with confined_shell(root) as second:
            assert not second.can("cat /etc/hostname") and not second.can("cat /etc/issue")
            assert "hostname" not in approver.request("read /etc/issue").rpartition("Run")[2]
            approver.answer("s", "quarantined")
            assert launcher.finish(second.process).returncode == 137
    refused = command("run", "manifest.yaml", "--", "true", cwd=root)
    assert refused.returncode == 125 and "is quarantined" in refused.errors
    assert command("accept", cwd=root).returncode == 0
    assert command("run", "manifest.yaml", "--", "true", cwd=root).returncode == 0


def test_an_installed_profile_takes_roots_grants_until_they_expire():
    root, began = project(ONLINE), time.time()
    machine.fencekernel(
        "compile-apparmor", root / "manifest.yaml", "--user", "agent", "--workspace", root, "--install"
    )
    shell = launcher.Shell(["aa-exec", "-p", "widget", "--", "bash"], root)
    try:
        (root / "manifest.yaml").write_text(ONLINE.replace("{write", '{read: ["/etc/fstab"], write'))
        assert "only root" in command("allow", "widget", "read", "/srv/other").errors
        assert not shell.can(READ)
        assert "sudo fencekernel allow widget read /etc/fstab" in hook(
            shell, "Read", {"file_path": "/etc/fstab"}
        )
        kept = allow("widget", "read", "/etc/issue", user="root")
        grant = allow("widget", "read", "/srv/other", "--ttl", "60s", user="root")
        assert shell.can(READ) and not shell.can("cat /etc/fstab")
        assert hook(shell, "Read", {"file_path": "/srv/other/plan.txt"}) == ""
        wait_until(lambda: time.sleep(3) or not shell.can(READ), seconds=150)
        assert shell.can("cat /etc/issue")
        service.wait_for("grant", began, grant=grant, status="expired")
        assert hook(shell, "Read", {"file_path": "/srv/other/plan.txt"}) != ""
        assert command("revoke", kept, user="root").returncode == 0 and not shell.can("cat /etc/issue")
    finally:
        shell.close()
        machine.fencekernel("uninstall", "widget", "--force")
    assert launcher.listed("grants", "--all") == []
