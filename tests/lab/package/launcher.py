"""`fencekernel run` without sudo, from the installed package."""

import json
import os
import signal
import time
from contextlib import closing
from pathlib import Path

import pytest

from guest import launcher, machine, running, service, web
from guest.launcher import command, confined_shell, project
from guest.machine import HOME, sh
from guest.terminal import Screen
from support.tailing import wait_until

SHELL = 'name: widget\nruntimes: [shell, coreutils]\ncapabilities: {filesystem: {write: ["./**"]}}\n'


@pytest.fixture(autouse=True)
def _installed():
    launcher.install()
    sh("rm", "-rf", HOME / ".config/fencekernel")
    yield
    wait_until(lambda: not running.leftovers(), running.leftovers, seconds=60)


def run(script, root, *options, **more):
    return command("run", "manifest.yaml", *options, "--", "bash", "-c", script, cwd=root, **more)


def test_membership_counts_at_once_both_ways():
    root = project(SHELL)
    refused = run("echo ran", root, user="outsider")
    assert (refused.returncode, refused.output) == (125, "")
    assert "usermod -aG fencekernel-users outsider" in refused.errors
    sh("usermod", "-aG", "fencekernel-users", "outsider")
    assert run("id -un", root, user="outsider").output == "outsider\n"
    sh("gpasswd", "-d", "outsider", "fencekernel-users")
    assert run("id -un", root, user="outsider").returncode == 125


def test_it_behaves_as_a_local_command_and_is_confined():
    root = project(SHELL)
    machine.write_files(HOME, {".ssh/id_ed25519": "placeholder\n"})
    script = 'tr a-z A-Z; echo "$COLOUR $MY_TOKEN $CHOSEN_TOKEN" $(umask) $(ulimit -n); '
    script += "cat ~/.ssh/id_ed25519; exit 7"
    line = "umask 027; ulimit -n 321; echo in | fencekernel run manifest.yaml"
    line += f" --env CHOSEN_TOKEN --report r.json -- bash -c '{script}'"
    env = {"COLOUR": "blue", "MY_TOKEN": "placeholder-1", "CHOSEN_TOKEN": "placeholder-2"}
    done = launcher.finish(launcher.start("bash", "-c", line, cwd=root, env=env))
    assert (done.returncode, done.output) == (7, "IN\nblue  placeholder-2 0027 321\n")
    assert "MY_TOKEN" in done.errors and "placeholder" not in done.errors and "protection ssh" in done.errors
    report = json.loads((root / "r.json").read_text())
    assert (report["run"]["exit_status"], report["gaps"]) == (7, [])
    assert (root / "r.json").owner() == "agent"
    assert command("run", "manifest.yaml", "--", "no-such-program", cwd=root).returncode == 127
    assert (
        launcher.finish(
            launcher.start("bash", "-c", "fencekernel run manifest.yaml -q -- yes | head -1", cwd=root)
        ).output
        == "y\n"
    )


@pytest.mark.parametrize("pipe", ["", " | cat"], ids=["terminal", "pipe"])
def test_ctrl_c_ctrl_z_and_resizing(pipe):
    script = "trap 'echo size $(stty size)' WINCH; trap 'echo > got; exit 9' INT; "
    script += "while :; do echo >> ticks; sleep 0.2; done"
    root = project(SHELL, {"loop": script})

    def is_ticking():
        before = (root / "ticks").stat().st_size
        time.sleep(3)
        return (root / "ticks").stat().st_size > before

    with closing(Screen(["bash", "--norc", "-i"], root, machine.ENVIRONMENT, as_agent=True)) as screen:
        screen.type(f"fencekernel run manifest.yaml -q -- bash loop{pipe}\n")
        screen.wait_for((root / "ticks").exists)
        screen.read_for(2)
        screen.resize(33, 111)
        screen.wait_for("size 33 111")
        screen.type("\x1a")
        screen.wait_for("Stopped")
        assert not is_ticking()
        screen.type("fg\n")
        screen.wait_for(is_ticking)
        screen.type("\x03")
        screen.wait_for(lambda: (root / "got").exists() and not running.leftovers())
        screen.read_for(3)
        screen.type("echo status=$? $(stty -a | grep -c -- ' -icanon')\n")
        screen.wait_for(f"status={130 if pipe else 9} 0")


@pytest.mark.parametrize("victim", ["client", "supervisor", "control process"])
def test_the_run_ends_and_is_cleared_when_a_process_of_its_own_dies(victim):
    shell = launcher.Shell(["fencekernel", "run", "manifest.yaml", "--", "bash"], project(SHELL))
    assert shell.can("sleep 999 >/dev/null & disown")
    supervisor = int(sh("pgrep", "-P", service.show("MainPID", "fencekernel-launcher")).stdout)
    sockets = sh("ss", "-xlpH", "src", "/run/fencekernel/runs/*").stdout
    control = int(sockets.partition("pid=")[2].partition(",")[0])
    assert len(launcher.run_processes()) == 2
    os.kill(
        {"client": shell.process.pid, "supervisor": supervisor, "control process": control}[victim],
        signal.SIGKILL,
    )
    wait_until(lambda: not launcher.run_processes() and not running.leftovers(), seconds=60)
    assert launcher.finish(shell.process).returncode in (137, -9)
    assert launcher.listed("ps") == []


def test_a_run_outlives_a_restart_of_the_launcher():
    with confined_shell(project(SHELL)) as shell:
        sh("systemctl", "restart", "fencekernel-launcher.socket", "fencekernel-launcher.service")
        assert run("echo next", "/srv/widget").output == "next\n"
        assert command("allow", shell.id, "read", "/etc/fstab").returncode == 0
        assert shell.can("cat /etc/fstab")


def test_a_user_runs_only_as_themselves_and_root_opens_nothing_for_them():
    root = project(SHELL)
    Path("/root/private").mkdir(exist_ok=True)
    Path("/root/private/m.yaml").write_text("name: hidden-word\nhidden-word: 1\n")
    (root / "link.yaml").symlink_to("/root/private/m.yaml")
    (root / "extends.yaml").write_text("name: x\nextends: /root/private/m.yaml\n")
    attempts = [
        ["manifest.yaml", "--user", "root"],
        ["manifest.yaml", "--home", "/srv"],
        ["link.yaml"],
        ["extends.yaml"],
        *(
            ["manifest.yaml", option, "/root/private/m.yaml"]
            for option in ("--suppress", "--report", "--env-file")
        ),
        *(["manifest.yaml", option, "/root/private"] for option in ("--workspace", "--rules", "--record")),
        ["manifest.yaml", "--record", "kept", "--key", "/etc/fencekernel/evidence.key"],
    ]
    for words in attempts:
        done = command("run", *words, "--", "echo", "ran", cwd=root)
        assert (done.returncode, done.output, "hidden-word" in done.errors) == (125, "", False), words
    assert os.listdir("/root/private") == ["m.yaml"]
    assert command("evidence", "keygen", HOME / f"key{time.time()}").returncode == 0
    key = max(HOME.glob("key*[0-9]"))
    assert (
        run("id -u", root, "--user", "agent", "--record", "kept", "--key", key).output
        == f"{machine.AGENT.pw_uid}\n"
    )
    assert "intact" in command("evidence", "verify", root / "kept", "--key", f"{key}.pub").output
    assert {path.owner() for path in (root / "kept").rglob("*")} == {"agent"}


def test_a_confined_process_cannot_launch_or_grant():
    manifest = launcher.ONLINE.replace("addresses:", 'sockets: ["/run/**"], addresses:').replace(
        "{write", '{read: ["/run/**", "/proc/**"], write'
    )
    root = project(manifest)
    machine.fencekernel(
        "compile-apparmor",
        root / "manifest.yaml",
        "--user",
        "agent",
        "--workspace",
        root,
        "--name",
        "plain",
        "-o",
        "/run/plain",
    )
    sh("apparmor_parser", "--replace", "/run/plain")
    with launcher.ceiling('trust: {sockets: ["/run/**"]}\n'), confined_shell(root) as shell:
        for line in ("run manifest.yaml -- true", f"allow {shell.id} read /etc/fstab", "approve"):
            done = machine.run(["fencekernel", *line.split()], root, "plain")
            assert done.returncode != 0 and "under the profile plain" in done.output, done.output
            status, output = shell.run(f"fencekernel {line}")
            assert status != 0 and "Traceback" not in output
        assert not shell.can("cat /etc/fstab")
        sandboxed = machine.run(["setpriv", "--no-new-privs", "fencekernel", "run", "--", "true"], root)
        assert sandboxed.returncode == 125 and "in a sandbox" in sandboxed.output
        assert command("allow", shell.id, "read", "/etc/fstab").returncode == 0 and shell.can(
            "cat /etc/fstab"
        )


def test_a_second_user_can_neither_see_nor_change_a_run():
    with confined_shell(project(SHELL)) as shell:
        grant = command("allow", shell.id, "read", "/etc/fstab").output.strip()
        (own,) = launcher.listed("ps")
        assert (own["id"], own["user"], own["name"], own["grants"]) == (shell.id, "agent", "widget", 1)
        assert shell.id in machine.fencekernel("ps").stdout
        assert launcher.listed("ps", user="other") == launcher.listed("grants", user="other") == []
        for words in (
            ["allow", shell.id, "read", "/etc/hostname"],
            ["allow", "widget", "read", "/etc/hostname"],
            ["revoke", grant],
        ):
            assert command(*words, user="other").returncode == 2
        files = [
            f"/run/fencekernel/runs/{own['uid']}/{own['label']}.json",
            f"/run/fencekernel/in-force/{own['label']}",
        ]
        for user, status in (("other", 1), ("agent", 0)):
            assert [
                launcher.finish(launcher.start("head", "-c1", path, user=user)).returncode for path in files
            ] == [status] * 2
        assert shell.can("cat /etc/fstab") and not shell.can("cat /etc/hostname")


def test_the_ceiling_bounds_manifests_trust_grants_and_runs():
    root = project(
        SHELL,
        {
            "secret.yaml": "name: s\ncapabilities:\n  secrets: {access: true}\n"
            "  filesystem: {read: [~/.ssh/id_ed25519]}\n"
        },
    )
    machine.write_files(HOME, {".ssh/id_ed25519": "placeholder\n"})
    with_key = ["run", "secret.yaml", "--trust", "--", "cat", HOME / ".ssh/id_ed25519"]
    line = launcher.CEILING.read_text().splitlines().index("  secrets: []") + 1
    refused = command(*with_key, cwd=root)
    assert refused.returncode == 125 and f"{launcher.CEILING}:{line}: trust.secrets" in refused.errors
    with launcher.ceiling("trust:\n  secrets: [~/.ssh/id_ed25519]\n"):
        assert command(*with_key, cwd=root).output == "placeholder\n"
    with launcher.ceiling(
        "runs_per_user: 1\nmax_ttl: 3h\nallow:\n  write: [/srv/**]\ndeny: {paths: [/etc/fstab]}\n"
    ):
        with confined_shell(root) as shell:
            assert f"{launcher.CEILING}:1: runs_per_user" in run("true", root).errors
            assert run("true", root, user="other").returncode == 0
            assert f"{launcher.CEILING}:4: allow.write" in command("allow", "widget", "write", "/opt").errors
            assert (
                f"{launcher.CEILING}:2: max_ttl"
                in command("allow", "widget", "read", "/opt", "--ttl", "4h").errors
            )
            assert f"{launcher.CEILING}:5" in command("allow", "widget", "read", "/etc/fstab").errors
            assert command("allow", "widget", "read", "/etc").returncode == 0
            assert shell.can("cat /etc/hostname") and not shell.can("cat /etc/fstab")
        assert run("true", root).returncode == 0


def test_with_no_manifest_it_takes_an_accepted_one_or_the_users_or_the_default():
    root = project()

    def name():
        done = command(
            "run", "--report", "/tmp/choice.json", "--", "sh", "-c", "echo $FENCEKERNEL_RUN", cwd=root
        )
        return done.output.partition(".run-")[0], done.errors

    assert (
        command("run", "--", "sh", "-c", "git init -q && python3 -c 'print(1)' > out", cwd=root).returncode
        == 0
    )
    assert (root / "out").read_text() == "1\n" and name()[0] == "widget"
    machine.write_files(HOME / ".config", {"fencekernel/manifest.yaml": "name: mine\nruntimes: [shell]\n"})
    machine.write_files(root, {"manifest.yaml": "name: project\nruntimes: [shell]\n"})
    chosen, said = name()
    assert chosen == "mine" and "fencekernel accept" in said
    assert command("accept", cwd=root).returncode == 0 and name()[0] == "project"
    (root / "manifest.yaml").write_text("name: edited\nruntimes: [shell]\n")
    assert name()[0] == "mine"
    with closing(
        Screen(
            ["fencekernel", "run", "--", "sh", "-c", "echo $FENCEKERNEL_RUN"],
            root,
            machine.ENVIRONMENT,
            as_agent=True,
        )
    ) as screen:
        screen.wait_for("has changed since you accepted it")
        screen.type("y\n")
        screen.wait_for("edited.run-")
        screen.wait_for(screen.has_ended)
    for folder in (HOME, "/", "/home"):
        done = command("run", "--", "true", cwd=folder)
        assert done.returncode == 125 and "too wide" in done.errors
    assert command("run", "--workspace", HOME, "--", "true").returncode == 0


def test_the_service_records_each_run_with_hosts_by_name():
    web.serve()
    root, began = project(launcher.ONLINE.replace("none.invalid", web.HOST)), time.time()
    script = f"curl -s http://{web.HOST}/hello.txt; curl -s http://refused.example.org/; "
    script += "cat /etc/fstab; echo $FENCEKERNEL_RUN_ID; exit 3"
    # The second run takes the first one's profile name.
    runs = [run(script, root, "--trust").output.split()[-1] for _ in range(2)]
    folders = list(map(launcher.recording_of, runs))
    assert len(set(folders)) == 2
    for run_id, folder in zip(runs, folders, strict=True):
        assert "intact" in machine.fencekernel("evidence", "verify", folder).stdout
        report = json.loads(machine.fencekernel("report", folder, "--format", "json").stdout)
        stored = report["sessions"][0]["run"]
        assert (stored["id"], stored["user"], stored["manifest"], stored["exit_status"]) == (
            run_id,
            "agent",
            f"{root}/manifest.yaml",
            3,
        )
        assert {(one["host"], one["outcome"], one["times"]) for one in report["requests"]} == {
            (web.HOST, "ok", 1),
            ("refused.example.org", "denied", 1),
        }
        denied = {(one["action"], one["resource"]) for one in report["denials"] if not one["incidental"]}
        assert denied == {("connect", "refused.example.org:80"), ("read", "/etc/fstab")}
        assert report["gaps"] == []
        assert (
            service.wait_for("run", began, run=run_id, exit_status="3")["_systemd_unit"]
            == "fencekernel.service"
        )
    resources = {entry["resource"] for entry in service.entries("finding", began)}
    assert "refused.example.org" in resources and not any("127.0.0.1" in found for found in resources)
    assert service.denials() == []


def test_bad_requests_are_refused_and_the_launcher_goes_on():
    script = """
from fencekernel.system.root_client import connect_to_root
for packets in ([b".[1"], [b'.{"version": 1, "profile": "x"}'], [b"+" + bytes(32768)] * 128):
    channel = connect_to_root("/run/fencekernel/launcher.sock")
    channel.receive()
    for packet in packets:
        channel.link.send(packet)
    print(channel.receive()["message"])
"""
    answers = launcher.finish(launcher.start("python3", "-c", script)).output.splitlines()
    assert [
        text in answer
        for text, answer in zip(("cannot be read", "fields", "larger than"), answers, strict=True)
    ] == [True] * 3
    assert run("true", project(SHELL)).returncode == 0
    assert "Traceback" not in sh("journalctl", "-u", "fencekernel-launcher", "--since=-2min").stdout


def test_sudo_still_works_and_its_run_takes_the_users_grants():
    root = project(SHELL)
    argv = ["fencekernel", "run", "manifest.yaml", "--", "bash"]
    shell = launcher.Shell(argv, root, user="root", env={"SUDO_USER": "agent"})
    assert shell.run("id -un")[1].strip() == "agent" and not shell.can("cat /etc/fstab")
    assert command("allow", "widget", "read", "/etc/fstab").returncode == 0 and shell.can("cat /etc/fstab")
    assert shell.close().returncode == 0
