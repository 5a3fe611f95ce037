"""`extends`: grants and denials add up, and trust stays with its file."""

import pytest

from fencekernel import InputError
from fencekernel.policy import extends

USERS = "home/.config/fencekernel/manifest.yaml"


def test_grants_and_denials_add_up_and_each_names_its_file(project):
    project.write({
        USERS: "extends: [./more.yaml]\ncapabilities:\n  filesystem:\n    deny: [./private/**]\n",
        "home/.config/fencekernel/more.yaml": "capabilities: {filesystem: {read: [~/notes/**]}}",
    })  # fmt: skip
    policy = project.compile(extends=["user"], filesystem={"write": ["./**", "~/.config/**"]})
    assert policy.decide("write", "./a") and policy.profile_name() == "t"
    assert policy.decide("read", "./private/a").reason.startswith(
        f"{project.root / USERS}:4: filesystem.deny"
    )
    assert "more.yaml:1: filesystem.read" in policy.decide("read", "~/notes/a").reason
    assert policy.decide("write", project.root / USERS).reason.startswith("protection ")


@pytest.mark.parametrize(("line", "is_on"), [("{enabled: false}", False), ("{}", True)])
def test_a_base_that_turns_the_network_off_wins(project, line, is_on):
    project.write({USERS: f"capabilities: {{network: {line}}}"})
    policy = project.compile(extends=["user"], network={"enabled": True})
    assert policy.decide("connect", "example.com").allowed == is_on


def test_a_trusted_base_lends_no_trust(project, monkeypatch):
    monkeypatch.setattr(extends, "only_root_can_write", lambda path: path.endswith("host.yaml"))
    base = {
        "secrets": {"access": True},
        "filesystem": {"read": ["~/.aws/config"]},
        "network": {"addresses": ["10.0.0.1"]},
    }
    project.write({"host.yaml": {"capabilities": base}})
    own = {"filesystem": {"read": ["~/.ssh/id_rsa"]}, "network": {"enabled": True, "addresses": ["10.0.0.2"]}}
    for trust in (False, True):
        policy = project.compile(extends=["../host.yaml"], trust=trust, **own)
        assert policy.decide("read", "~/.aws/config") and policy.decide("connect", "10.0.0.1")
        assert (
            policy.decide("read", "~/.ssh/id_rsa").allowed,
            policy.decide("connect", "10.0.0.2").allowed,
        ) == (trust, trust)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, r"m.yaml:\d: cannot read .*base.yaml: no such file"),
        ({"work/base.yaml": "extends: m.yaml"}, r"base.yaml:1: .*m.yaml ends up extending itself"),
        ({"work/base.yaml": "\nruntimes: [nope]"}, r"base.yaml:2: there is no runtime"),
        ({"work/base.yaml/x": ""}, r"m.yaml:\d: .*base.yaml is a folder"),
    ],
)
def test_a_bad_base_is_named_with_its_line(project, files, message):
    project.write(files)
    with pytest.raises(InputError, match=message):
        project.compile(extends=["base.yaml"])
