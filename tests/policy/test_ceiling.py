import pytest
import yaml

from fencekernel.model.errors import InputError
from fencekernel.policy.ceiling import Ceiling
from fencekernel.policy.decide import decide
from fencekernel.policy.manifest import Entry, parse_manifest
from fencekernel.policy.options import ResolveOptions
from fencekernel.policy.resolve import resolve
from fencekernel.system.yamlfile import YamlFile

ONLINE = "network: {enabled: true, %s}"
KEY = "secrets: {access: true}, filesystem: {read: [~/.ssh/id_rsa]}"
SERVICE = "services: [{url: 'https://%s', url_variable: U, key_variable: K}]"


def bounded(project, ceiling, capabilities):
    bounds = Ceiling(YamlFile("ceiling.yaml", f"schema: 1\n{ceiling}"))
    manifest = bounds.with_denials(parse_manifest(f"name: m\ncapabilities: {{{capabilities}}}", "m.yaml"))
    options = ResolveOptions(
        str(project.work), str(project.home), trust=True, variables={"SSH_AUTH_SOCK": "/s"}
    )
    policy = resolve(manifest, options)
    bounds.check_manifest(manifest, policy, trust=True)
    return policy


@pytest.mark.parametrize(
    ("key", "listed", "within", "beyond"),
    [
        ("allow.read", "/srv/**", "filesystem: {read: [/srv/a/*.txt]}", "filesystem: {read: [/srv*/**]}"),
        ("allow.read", "/srv/**", "filesystem: {write: [/srv/a]}", "filesystem: {write: [/opt/a]}"),
        (
            "allow.write",
            "~/code/**",
            "filesystem: {write: [~/code/], read: [/**]}",
            "filesystem: {write: [~/]}",
        ),
        (
            "allow.write",
            "~/code/**",
            "filesystem: {write: [~/code/a/]}",
            "filesystem: {write: [~/code/../b/]}",
        ),
        (
            "allow.read",
            "~/code/**",
            "filesystem: {read: [~/code/a/]}",
            "filesystem: {read: [~/code/out/]}",
        ),
        ("allow.execute", "/usr/bin/**", "process: {execute: [env]}", "process: {execute: [./**]}"),
        ("allow.runtimes", "python", "runtimes: [python]", "runtimes: [developer]"),
        (
            "allow.domains",
            "example.com",
            ONLINE % "domains: [a.example.com]",
            ONLINE % "domains: [example.org]",
        ),
        ("allow.domains", "example.com", ONLINE % "domains: [none.invalid]", ONLINE % "domains: []"),
        (
            "allow.domains",
            "example.com",
            ONLINE % "domains: [example.com]",
            ONLINE % "domains: [example.com:22]",
        ),
        (
            "allow.domains",
            "example.com",
            ONLINE % "domains: [example.com], addresses: [192.0.2.7]",
            ONLINE % "domains: [example.com], addresses: [example.org]",
        ),
        (
            "trust.addresses",
            "192.0.2.0/28",
            ONLINE % "addresses: [192.0.2.7]",
            ONLINE % "addresses: [192.0.2.0/24]",
        ),
        (
            "trust.sockets",
            "ssh-agent",
            ONLINE % "sockets: [ssh-agent]",
            ONLINE % "sockets: [/run/docker.sock]",
        ),
        ("trust.secrets", "~/.ssh/id_rsa", KEY, KEY.replace("id_rsa", "config")),
        (
            "trust.unprotect",
            "~/bin/**",
            "filesystem: {unprotect: [~/bin/**]}",
            "filesystem: {unprotect: [~/**]}",
        ),
        (
            "trust.services",
            "example.com",
            ONLINE % (SERVICE % "example.com"),
            ONLINE % (SERVICE % "example.org"),
        ),
    ],
)
def test_each_bound_refuses_with_its_line_and_the_manifests(project, key, listed, within, beyond):
    (project.home / "code").mkdir()
    (project.home / "code/out").symlink_to(project.root)
    ceiling = "{}:\n  {}: ['{}']".format(*key.split("."), listed)
    assert bounded(project, ceiling, within).name == "m"
    with pytest.raises(InputError, match=rf"^ceiling.yaml:3: {key} does not permit .*m.yaml:2"):
        bounded(project, ceiling, beyond)


@pytest.mark.parametrize("ceiling", ["", "trust: {unprotect: ['~/**']}"])
@pytest.mark.parametrize(
    "asked", [KEY, "filesystem: {unprotect: [~/.ssh/**]}", "filesystem: {unprotect: [~/.npmrc]}"]
)
def test_no_secret_is_lifted_unless_it_is_listed_as_one(project, ceiling, asked):
    with pytest.raises(InputError, match=r"trust\.(secrets|unprotect) does not permit"):
        bounded(project, ceiling, asked)


def test_a_refused_path_is_explained_with_what_is_permitted(project):
    with pytest.raises(InputError) as refusal:
        bounded(project, "allow: {write: ['~/code/**']}", "filesystem: {write: ['./**']}")
    assert refusal.value.hint.startswith("it permits ~/code/**, and the workspace is /")


def test_denials_hold_whatever_is_granted(project):
    asked = "filesystem: {read: [/srv/**]}, " + ONLINE % "addresses: [0.0.0.0/0]"
    policy = bounded(project, "deny: {paths: [/srv/*/hr]}", asked)
    assert decide(policy, "read", "/srv/a/b").allowed and decide(policy, "connect", "192.0.2.7:80").allowed
    assert decide(policy, "read", "/srv/a/hr/b").reason.startswith("ceiling.yaml:2")
    denied = yaml.safe_load(open(Ceiling().bounds["deny.hosts"].source))["deny"]["hosts"]  # noqa: SIM115
    assert not any(decide(policy, "connect", host.partition("/")[0]).allowed for host in denied)


@pytest.mark.parametrize(
    "text",
    [
        "alow: {}",
        "allow: {writes: []}",
        "allow: {write: [./**]}",
        "allow: {write: [/srv/*/a]}",
        "allow: {runtimes: [pyton]}",
        "deny: {hosts: ['*']}",
        "runs_per_user: many",
        "runs_per_user: 1000",
        "max_ttl: soon",
        "max_ttl: [1h]",
    ],
)
def test_a_mistake_names_its_line(text):
    with pytest.raises(InputError, match=r"^ceiling.yaml:2: "):
        Ceiling(YamlFile("ceiling.yaml", f"schema: 1\n{text}"))


def test_a_star_gets_nothing_from_the_operators_base(project):
    ceiling = Ceiling(YamlFile("ceiling.yaml", "allow: {domains: [example.com]}"))
    base = parse_manifest(
        f"name: m\ncapabilities: {{{ONLINE % 'domains: [example.org]'}}}", "host", operators_own=True
    )
    widened = base.with_entries([("domains", Entry("*", 2, "capabilities.network.domains", "m.yaml"))])
    options = ResolveOptions(str(project.work), str(project.home))
    ceiling.check_manifest(base, resolve(base, options), trust=False)
    with pytest.raises(InputError, match=r"every public host, which is what m.yaml:2"):
        ceiling.check_manifest(widened, resolve(widened, options), trust=False)


def test_a_file_that_gits_settings_name_is_bound_too(project):
    ceiling = "allow: {read: [~/**]}"
    project.write({"home/.gitconfig": "[core]\nexcludesfile = ~/ignored"})
    assert decide(bounded(project, ceiling, "runtimes: [git]"), "read", f"{project.home}/ignored").allowed
    project.write({"home/.gitconfig": "[core]\nexcludesfile = /srv/data.csv"})
    with pytest.raises(InputError, match=r"allow\.read does not permit runtime git"):
        bounded(project, ceiling, "runtimes: [git]")
