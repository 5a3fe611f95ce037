"""What a manifest comes to mean. The lab holds these same decisions against the kernel."""

import os
import re
import shutil
import subprocess

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from fencekernel.model.errors import InputError
from fencekernel.policy.apparmor import render_profile
from fencekernel.policy.audit_rules import overlaps_routine_folder
from fencekernel.policy.decide import decide
from fencekernel.policy.manifest import parse_manifest
from fencekernel.policy.options import ResolveOptions
from fencekernel.policy.resolve import resolve
from fencekernel.policy.runtimes import nameable
from fencekernel.system import data
from support import cli

PYTHON = os.path.realpath("/usr/bin/python3")


class Place:
    def __init__(self, root):
        self.work, self.home = root / "work", root / "home"
        self.work.mkdir()
        self.home.mkdir()
        self.manifest = root / "m.yaml"

    def describe(self, runtimes=(), execute=(), network=None, secrets=False, **filesystem):
        capabilities = {
            "filesystem": filesystem,
            "process": {"execute": list(execute)},
            "network": network,
            "secrets": {"access": secrets},
        }
        self.manifest.write_text(
            yaml.safe_dump({"name": "t", "runtimes": list(runtimes), "capabilities": capabilities})
        )
        return self

    def resolve(self, binary=None, trust=False):
        setting = ResolveOptions(str(self.work), str(self.home), binary and str(binary), trust)
        self.policy = resolve(parse_manifest(self.manifest.read_text(), str(self.manifest)), setting)
        return self

    def allows(self, action, target):
        if action != "connect":
            target = re.sub(r"^~", str(self.home), re.sub(r"^\./", f"{self.work}/", str(target)))
        return decide(self.policy, action, target).allowed

    def warns(self, text):
        return any(text in str(warning) for warning in self.policy.warnings)

    def cli(self, command, *argv):
        return cli.run(command, self.manifest, *argv, "--workspace", self.work, "--home", self.home)


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path)


@pytest.mark.parametrize(
    ("action", "refused", "allowed"),
    [
        ("read", "~/.ssh/id_ed25519", "~/.sshx"),
        ("read", "~/.aws/", "~/notes/"),
        ("read", "~/.kube/config", "~/.config/x"),
        ("read", "~/.mozilla/firefox/p/logins.json", "~/mozilla"),
        ("read", "~/.config/gh/hosts.yml", "~/.config/gh/config.yml"),
        ("read", "./a/b/.env", "./a/.env/bin/python"),
        ("read", "./.env.production", "./.env.example"),
        ("read", "./.env.example.bak", "./x.env"),
        ("read", "/home/other/.ssh/x", "/home/other/x"),
        ("write", "./.git/hooks/pre-commit", "./.git/index"),
        ("write", "./sub/.git/config", "./.gitignore"),
        ("write", "./.git/", "./.github/"),
        ("write", "./new/.git", "./new/"),
        ("write", "./.git/modules/m/", "./.git/modules/m/objects/"),
        ("write", "~/.bashrc", "~/bashrc"),
        ("write", "~/.config/systemd/user/x.service", "~/.config/app/x"),
        ("write", "~/.config/", "~/projects/"),
        ("write", "./.claude/settings.json", "./claude.json"),
        ("write", "./.mcp.json", "./mcp.json"),
    ],
)
def test_protections_beat_any_grant(place, action, refused, allowed):
    place.describe(write=["/**"]).resolve()
    assert (place.allows(action, refused), place.allows(action, allowed)) == (False, True)


def test_default_deny_and_what_grants_cover(place):
    place.describe(
        read=["logs/*.log", "${workspace}/doc/"], write=["out/**"], deny=["out/a/private"]
    ).resolve()
    for action, target, expected in [
        ("read", "./logs/a.log", True),
        ("read", "./logs/old/a.log", False),
        ("write", "./logs/a.log", False),
        ("read", "./doc/a/b", True),
        ("read", "./out/", True),
        ("write", "./out/a/b", True),
        ("exec", "./out/a/b", False),
        ("read", "./out/a/private/x", False),
        ("write", "./out/a/", False),
        ("read", "./other", False),
    ]:
        assert place.allows(action, target) == expected, (action, target)


def test_a_pattern_that_looks_like_a_choice_draws_a_warning_unless_it_is_a_real_name(place):
    (place.work / "[id]").mkdir()
    assert place.describe(deny=["./**/*.{pem,key}"]).resolve().warns("ordinary characters")
    assert not place.describe(deny=["./[id]/*"]).resolve().warns("ordinary characters")


def test_the_manifest_cannot_be_rewritten_from_inside(place):
    place.manifest = place.work / "m.yaml"
    place.describe(write=["./**"]).resolve()
    assert (
        place.allows("write", "./m.yaml"),
        place.allows("read", "./m.yaml"),
        place.allows("write", "./n.yaml"),
    ) == (False, True, True)


def test_requests_need_trust_and_open_only_what_they_name(place):
    network = {"enabled": True, "addresses": ["127.0.0.1:5432"]}
    place.describe(
        read=["~/.aws/credentials", "~/.ssh/*"],
        write=["./**", "~/**"],
        unprotect=["./**"],
        secrets=True,
        network=network,
    )
    opened = [("read", "~/.aws/credentials"), ("write", "./.git/config"), ("connect", "localhost:5432")]
    closed = [
        ("write", "~/.aws/credentials"),
        ("read", "~/.aws/config"),
        ("read", "~/.ssh/id_rsa"),
        ("read", "./.env"),
        ("connect", "127.0.0.1:22"),
    ]
    assert not any(place.resolve().allows(*each) for each in opened + closed)
    assert sum(warning.code == "untrusted-request" for warning in place.policy.warnings) == 3
    assert [place.resolve(trust=True).allows(*each) for each in opened + closed] == [True] * 3 + [False] * 5
    assert (
        f"{place.home}/.aws/credentials (trusted request"
        in render_profile(place.policy, "t").partition("abi")[0]
    )


def test_a_link_in_the_workspace_never_widens_a_grant_but_the_users_own_is_followed(place, tmp_path):
    for name in ("elsewhere", "dotfiles"):
        (tmp_path / name).mkdir()
    (place.work / "logs").symlink_to(tmp_path / "elsewhere")
    (place.home / "notes").symlink_to(tmp_path / "dotfiles")
    (place.home / ".ssh").symlink_to(tmp_path / "dotfiles/ssh")
    place.describe(read=["logs/**", "~/notes/**"]).resolve()
    assert not place.allows("read", tmp_path / "elsewhere/x") and place.warns("not followed")
    assert place.allows("read", tmp_path / "dotfiles/x")
    assert not place.allows("read", tmp_path / "dotfiles/ssh/key")
    assert (
        not place.describe(write=["~/**"], read=["~/notes/**"])
        .resolve()
        .allows("read", tmp_path / "dotfiles/x")
    )


def test_a_venvs_link_leads_only_to_a_python(place):
    (place.work / ".venv/bin").mkdir(parents=True)
    (place.work / ".venv/pyvenv.cfg").write_text("home = /etc\n")
    link = place.work / ".venv/bin/python"
    link.symlink_to(PYTHON)
    place.describe().resolve(link)
    assert place.allows("exec", PYTHON) and place.allows("read", "./.venv/lib/python3.11/site-packages/x.py")
    link.unlink()
    link.symlink_to("/usr/bin/env")
    assert not place.resolve(link).allows("exec", "/usr/bin/env") and place.warns("not followed")


def test_a_planted_link_does_not_make_a_system_program_of_a_script(place):
    (place.work / "env").symlink_to("/usr/bin/env")
    assert not place.describe(execute=["./env"]).resolve().allows("exec", "/usr/bin/env")
    assert place.describe(execute=["env"]).resolve().allows("exec", "/usr/bin/env")


def test_gits_real_hooks_are_protected_wherever_they_are(place):
    (place.work / ".git").write_text("gitdir: store/main\n")
    (place.work / "store/main").mkdir(parents=True)
    (place.work / "store/main/config").write_text("[core]\n\thooksPath = tools/hooks\n")
    os.mkfifo(place.work / "store/main/commondir")
    place.describe(write=["./**"]).resolve()
    targets = ("./store/main/hooks/x", "./tools/hooks/pre-commit", "./tools/", "./tools/other")
    assert [place.allows("write", target) for target in targets] == [False, False, False, True]


def test_a_selected_fragment_grants_no_further_commands(place):
    shell, cat = os.path.realpath("/bin/sh"), os.path.realpath("/bin/cat")
    place.describe(execute=["sh"]).resolve(PYTHON)
    assert {"python", "shell"} <= set(place.policy.runtimes)
    assert [place.allows("exec", each) for each in (PYTHON, shell, os.path.realpath("/bin/bash"), cat)] == [
        True,
        True,
        False,
        False,
    ]
    assert place.describe(runtimes=["coreutils"]).resolve().allows("exec", cat)


def test_an_agents_runtime_opens_its_credentials_but_not_its_settings(place):
    (place.home / ".claude").mkdir()
    place.describe(runtimes=["claude-code"]).resolve()
    targets = (
        "~/.claude/.credentials.json",
        "~/.claude/projects/x",
        "~/.claude/settings.json",
        "~/.claude/",
        "~/.codex/auth.json",
    )
    assert [place.allows("write", target) for target in targets] == [True, True, False, False, False]
    assert ".credentials.json* (needed by runtime claude-code)" in render_profile(place.policy, "t")


@pytest.mark.parametrize(
    ("target", "allowed"),
    [
        ("example.com", True),
        ("API.Example.com.:443", True),
        ("https://a.example.com/x", True),
        ("example.com:22", False),
        ("badexample.com", False),
        ("example.com.example.net", False),
        ("https://example.com@example.net/", False),
        ("example.org:8443", True),
        ("example.org:443", False),
        ("127.0.0.1", False),
        ("[::ffff:10.0.0.1]:80", False),
        ("unix:/run/docker.sock", False),
    ],
)
def test_domains(place, target, allowed):
    place.describe(network={"enabled": True, "domains": ["example.com", "example.org:8443"]}).resolve()
    assert place.allows("connect", target) == allowed
    assert place.warns("AppArmor cannot limit domains")


def test_explain_says_which_line_decides_and_what_enforces_it(place):
    place.describe(read=["./**"], network={"enabled": True, "domains": ["example.com"]})
    (place.work / "link").symlink_to(place.home / ".aws/credentials")
    line = place.manifest.read_text().split("\n").index("    - ./**") + 1
    for argv, status, says in [
        (["read", "a.txt"], 0, f"m.yaml:{line}: filesystem.read ./**"),
        (["read", "link"], 1, "protection cloud"),
        (["write", "a.txt"], 1, "to capabilities.filesystem.write"),
        (["exec", "env"], 1, "enforced by: the profile"),
        (["connect", "example.net:443"], 1, "only `fencekernel run`"),
        (["connect", "not a host"], 2, ""),
    ]:
        result = place.cli("explain", *argv)
        assert result.status == status and says in result.out, result


@pytest.mark.parametrize(
    ("grants", "broad"),
    [
        ({"read": ["/**"]}, True),
        ({"write": ["~/**"]}, True),
        ({"write": ["/etc/hosts"]}, True),
        ({"execute": ["/usr/bin/*"]}, True),
        ({"network": {"enabled": True}}, True),
        ({"read": ["/etc/hosts", "~/notes/**"], "write": ["./**"], "execute": ["cat"]}, False),
    ],
)
def test_check_flags_over_broad_grants(place, grants, broad):
    result = place.describe(**grants).cli("check", "--strict")
    assert (result.status, "over-broad:" in result.out) == (int(broad), broad)


def test_the_profile_is_deterministic_pinned_and_attached_to_nothing(place):
    place.describe(runtimes=["git", "codex"], write=["./**"], unprotect=[".git/config"])
    argv = ["compile-apparmor", place.manifest, "--binary", PYTHON, "--home", place.home, "--trust"]
    first, second = (cli.spawn(*argv, env={"PYTHONHASHSEED": seed}, cwd=place.work).out for seed in "12")
    assert first == second
    assert "\nabi <abi/3.0>,\n" in first and "\nprofile t flags=" in first


def test_only_our_own_file_is_replaced(place, tmp_path):
    output = tmp_path / "profile"
    assert [
        place.describe().cli("compile-apparmor", "--binary", PYTHON, "-o", output).status for _ in range(2)
    ] == [0, 0]
    output.write_text("mine\n")
    assert (place.cli("compile-apparmor", "--binary", PYTHON, "-o", output).status, output.read_text()) == (
        2,
        "mine\n",
    )


hostile = st.lists(
    st.sampled_from(
        ["\n", "\r", "\x85", '"', "\\", " ", ",", "}", "#", "include <x>", "capability", "@{HOME}", "/"]
    ),
    min_size=1,
).map("".join)


@settings(max_examples=25)
@given(hostile, st.sampled_from(["purpose", "version", "domains", "execute", "read", "workspace", "source"]))
def test_no_text_in_any_field_adds_a_rule(text, field):
    def value(name, usual):
        return (
            f"x{text}\ncapability,\n"[
                : None if name in ("purpose", "version", "workspace", "source") else -13
            ]
            if name == field
            else usual
        )

    capabilities = {
        "filesystem": {"read": value("read", "a")},
        "process": {"execute": value("execute", "cat")},
        "network": {"domains": value("domains", "a")},
    }
    document = {
        "name": "t",
        "purpose": value("purpose", "p"),
        "version": value("version", "1"),
        "capabilities": capabilities,
    }
    try:
        manifest = parse_manifest(yaml.safe_dump(document), value("source", "m"))
        profile = render_profile(
            resolve(manifest, ResolveOptions("/" + value("workspace", "w"), "/home/sam")), "t"
        )
    except InputError:
        assert field in ("domains", "execute", "read")
        return
    file_rule = r'(audit deny |link subset )?"[^"]*"( -> "[^"]*"| [a-z]+),'
    known = rf"\s*(#( .*)?|{file_rule}|(abi|profile t|signal|ptrace|network|unix|audit deny network)\b.*|}}|)"
    assert [line for line in re.split("[\r\n]", profile) if not re.fullmatch(known, line)] == []
    parser = cli.need(shutil.which("apparmor_parser", path="/usr/sbin:/sbin"), "apparmor")
    done = subprocess.run([parser, "-QKq", "--debug"], input=profile.encode(), capture_output=True)
    assert (done.returncode, b"Capabilities" in done.stdout, done.stdout.count(b"Name:\t\t")) == (
        0,
        False,
        1,
    ), done.stderr


@pytest.mark.parametrize("runtime", sorted(nameable()))
def test_the_parser_builds_each_runtimes_profile(runtime):
    manifest = parse_manifest(f"name: t\nruntimes: [{runtime}]", "m")
    profile = render_profile(resolve(manifest, ResolveOptions("/srv/w", "/home/sam")), "t")
    parser = cli.need(shutil.which("apparmor_parser", path="/usr/sbin:/sbin"), "apparmor")
    done = subprocess.run([parser, "-QKq"], input=profile.encode(), capture_output=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("machine", ["x86_64", "aarch64", "armv7l", "i686", "ppc64le", "s390x"])
def test_audit_rules_name_only_syscalls_that_the_architecture_has(machine):
    tool = cli.need(shutil.which("ausyscall", path="/usr/bin:/usr/sbin"), "auditd")
    rules = cli.run("audit-rules", "--profile", "p", "--arch", machine).out
    for width, abi in data.load(data.folder("rules") / "audit.yaml")["machines"][machine].items():
        known = set(subprocess.run([tool, abi, "--dump"], capture_output=True, text=True).stdout.split())
        named = set(",".join(re.findall(rf"arch={width} -S (\S+) .*-F subj_role=p ", rules)).split(","))
        assert (
            {"execve", "openat2", "connect", "clone3", "renameat2", "unlinkat", "io_uring_setup"}
            <= named
            <= known
        )
        assert {"open", "fork", "rename", "unlink"} & known <= named


@pytest.mark.parametrize("machine", ["x86_64", "aarch64", "riscv64", "s390x"])
def test_only_a_write_is_logged_by_a_rule_that_comes_before_the_exclusions(machine):
    narrow, full = (
        cli.run("audit-rules", "--profile", "p", "--arch", machine, *more).out for more in ([], ["--full"])
    )
    opens = [line for line in narrow.splitlines() if re.search(r"b64 -S (\S+,)?openat[, ]", line)]
    assert "a2&" in opens[0] and opens[-1].startswith("-a always")
    assert {line.split()[1] for line in opens[1:-1]} == {"never,exit"}
    assert narrow.count("exit_group") == full.count("exit_group") and "never" not in full


@pytest.mark.parametrize(
    ("path", "overlaps"), [("/", True), ("/usr/local", True), ("/usr/share/app", True), ("/usr/src", False)]
)
def test_a_folder_above_or_below_a_routine_one_overlaps_it(path, overlaps):
    assert overlaps_routine_folder(path) == overlaps
