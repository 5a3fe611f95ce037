"""What a run with a /tmp of its own shares with the host, and where the protections hold in it."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fencekernel.policy import globs, private_tmp
from fencekernel.policy.decide import decide
from fencekernel.policy.manifest import parse_manifest
from fencekernel.policy.model import PrivateTmp
from fencekernel.policy.options import LauncherGrants, ResolveOptions
from fencekernel.policy.prune import without_idle_denials
from fencekernel.policy.resolve import resolve

LAYOUT = PrivateTmp(("/tmp", "/var/tmp", "/dev/shm"), ("/tmp/work", "/var/tmp/a"))
NAMES = st.sampled_from(["tmp", "tmpx", "tm", "var", "dev", "shm", "work", "work2", "a", ".env"])


@settings(derandomize=True, max_examples=500)
@given(st.sampled_from(["", "/tmp", "/var", "/var/tmp", "/dev"]), st.lists(NAMES, max_size=3))
def test_protections_hold_on_the_host_and_the_grant_covers_only_what_is_private(start, names):
    folder = "/".join((start, *names))
    path, protected = f"{folder}/.env", private_tmp.outside_private(LAYOUT, globs.parse("/**/.env"))
    assert bool(globs.Matcher(private_tmp.private_globs(LAYOUT)).matches(path)) == LAYOUT.holds(path)
    assert bool(globs.Matcher([protected]).matches(path)) == (
        not LAYOUT.holds(path) or folder in LAYOUT.folders
    )


@pytest.mark.parametrize(
    ("grant", "shared"),
    [
        ("read: [./**]", []),
        ("write: [TMP/data/deep/**]", ["data"]),
        ("read: [TMP/input.txt, TMP/missing]", ["input.txt"]),
        ("write: [TMP/input.txt]", None),
        ("write: [TMP/new/**]", None),
        ("read: [TMP/**]", None),
        ("read: [TMP/dat*/**]", None),
    ],
)
def test_what_a_manifest_names_stays_the_hosts(tmp_path, monkeypatch, grant, shared):
    monkeypatch.setattr(private_tmp, "TEMPORARY_FOLDERS", (str(tmp_path),))
    (tmp_path / "data").mkdir()
    (tmp_path / "input.txt").touch()
    manifest = parse_manifest(
        f"name: t\ncapabilities: {{filesystem: {{{grant.replace('TMP', str(tmp_path))}}}}}", "m"
    )
    policy = resolve(manifest, ResolveOptions("/srv/w", None, launch=LauncherGrants(private_tmp=True)))
    expected = (
        PrivateTmp()
        if shared is None
        else PrivateTmp((str(tmp_path),), tuple(f"{tmp_path}/{name}" for name in shared))
    )
    assert policy.private_tmp == expected


@cache
def whole_and_pruned():
    text = "name: t\nruntimes: [git]\n"
    text += "capabilities: {filesystem: {write: [./**, /a/*.git, /b/.git/**, /c/*/x/**]}}"
    launch = LauncherGrants(private_tmp=True, supervises_git=True)
    policy = resolve(parse_manifest(text, "m"), ResolveOptions("/w", None, launch=launch))
    return policy, without_idle_denials(policy)


GIT_NAMES = st.sampled_from([".git", "a.git", "modules", "worktrees", "hooks", "config", "x", ".envrc"])


@settings(derandomize=True, max_examples=1000)
@given(
    st.sampled_from(["/w", "/a", "/b/.git", "/c/.git/x", "/tmp", "/z"]),
    st.lists(GIT_NAMES, max_size=5),
    st.booleans(),
)
def test_a_runs_smaller_profile_allows_the_same_writes(start, names, is_folder):
    path = "/".join((start, *names)) + ("/" if is_folder else "")
    whole, pruned = whole_and_pruned()
    assert [rule for rule in pruned.rules if rule not in whole.rules]
    assert decide(whole, "write", path).allowed == decide(pruned, "write", path).allowed
