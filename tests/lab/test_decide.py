"""Holds `decide` against the kernel, on generated manifests over generated trees."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest

from fencekernel.policy.apparmor import render_profile
from fencekernel.policy.decide import decide
from fencekernel.policy.manifest import parse_manifest
from fencekernel.policy.options import ResolveOptions
from fencekernel.policy.resolve import resolve
from guest import machine

ACCESSES_EACH = 800
PLAIN = ["src", "out", "data", "a.txt", "b.py", "c.pem", "ab", "a", "x-1", "x-2"]
AWKWARD = [
    "two words",
    'q"uote',
    "[id]",
    "a,b",
    "{x,y}",
    "@{HOME}",
    "naïve",
    "日本",
    "back\\x41",
    "#x",
    "^",
    "a'b",
]
PROTECTED = [
    ".env",
    ".env.local",
    ".env.example",
    ".env.exam",
    ".git",
    "hooks",
    "config",
    ".ssh",
    ".aws",
    ".bashrc",
]
ACTIONS = {
    "read": "read",
    "list": "read",
    "write": "write",
    "create": "write",
    "mkdir": "write",
    "exec": "exec",
}

# It runs as root under the profile, so that only AppArmor can refuse. It reads its list from standard input.
PROBE = """
import json, os, sys
def run(path):
    try:
        os.execv(path, [path])
    except OSError as error:
        # The files are empty, so one that AppArmor lets through fails later, for its format.
        if error.errno != 8: raise
acts = {
    "read": lambda path: os.close(os.open(path, os.O_RDONLY)),
    "list": os.listdir,
    "write": lambda path: os.close(os.open(path, os.O_WRONLY)),
    "create": lambda path: (os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)), os.unlink(path)),
    "mkdir": lambda path: (os.mkdir(path), os.rmdir(path)),
    "exec": run,
}
def attempt(act, path):
    try:
        acts[act](path)
    except PermissionError:
        return False
    return True
json.dump([attempt(*access) for access in json.load(sys.stdin)], sys.stdout)
"""


def grow(rng, root):
    folders, files = [root / "work", root / "home"], []
    for name in ("work/.git", "work/.git/hooks", "home/.ssh", "home/.aws"):
        folders.append(root / name)
    for folder in folders:
        folder.mkdir(parents=True)
    while len(files) < 150:
        path = rng.choice(folders) / rng.choice(PLAIN * 3 + AWKWARD + PROTECTED)
        if path.exists():
            continue
        if rng.random() < 0.2 and len(path.parts) < 8:
            path.mkdir()
            folders.append(path)
        else:
            path.touch(0o755)
            files.append(path)
    return folders, files


def pattern(rng, root, paths, *, wild=True):
    anchor, *names = rng.choice(paths).relative_to(root).parts
    for index, name in enumerate(names if wild else ()):
        names[index] = rng.choice([name] * 7 + ["*", "**", name[:1] + "*", "*" + name[-2:], "?" + name[1:]])
    start = rng.choice({"work": [".", "${workspace}", f"{root}/work"], "home": ["~", f"{root}/home"]}[anchor])
    return "/".join([start, *names])


def manifest_for(rng, root, folders, files):
    def trees(count, **options):
        return [pattern(rng, root, folders, **options) + "/**" for _ in range(count)]

    def singles(count, **options):
        return [pattern(rng, root, files + folders[2:], **options) for _ in range(count)]

    whole = rng.sample(["./**", "~/**"], 2)
    filesystem = {
        "read": [whole[0], *trees(2), *singles(4), *singles(3, wild=False)],
        "write": [rng.choice(whole), *trees(3), *singles(4)],
        "deny": [pattern(rng, root, files + folders[2:]) for _ in range(rng.randrange(3))],
        "unprotect": singles(2, wild=False) + trees(rng.randrange(2), wild=False),
    }
    process = {"execute": trees(2) + [pattern(rng, root, files) for _ in range(5)]}
    secrets = {"access": rng.random() < 0.7}
    return {
        "name": "generated",
        "capabilities": {"filesystem": filesystem, "process": process, "secrets": secrets},
    }


def accesses_for(rng, folders, files):
    accesses = {}
    while len(accesses) < ACCESSES_EACH:
        act = rng.choice(["read", "read", "list", "write", "write", "create", "create", "mkdir", "exec"])
        path = rng.choice(files if act in ("read", "write", "exec") else folders)
        if act in ("create", "mkdir"):
            path /= rng.choice(PLAIN + AWKWARD + PROTECTED)
        if path.exists() != (act in ("create", "mkdir")):
            accesses[act, os.fspath(path)] = None
    return list(accesses)


@pytest.mark.parametrize("manifests", [2, pytest.param(14, marks=pytest.mark.slow)])
def test_decide_and_the_kernel_agree(manifests):
    disagreements, verdicts = [], []
    for seed in range(manifests):
        rng, root = random.Random(seed), Path("/srv/generated")
        shutil.rmtree(root, ignore_errors=True)
        folders, files = grow(rng, root)
        text = json.dumps(manifest_for(rng, root, folders, files), ensure_ascii=False)
        setting = ResolveOptions(f"{root}/work", f"{root}/home", "/usr/bin/python3", trust=seed % 2 == 0)
        policy = resolve(parse_manifest(text, "generated.yaml"), setting)
        machine.sh("apparmor_parser", "--replace", "--skip-cache", input=render_profile(policy, "generated"))
        accesses = accesses_for(rng, folders, files)
        probe = machine.sh(
            "aa-exec",
            "-p",
            "generated",
            "--",
            "/usr/bin/python3",
            "-I",
            "-c",
            PROBE,
            input=json.dumps(accesses),
        )
        for (act, path), allowed in zip(accesses, json.loads(probe.stdout), strict=True):
            decision = decide(policy, ACTIONS[act], f"{path}/" if act in ("list", "mkdir") else path)
            verdicts.append(allowed)
            if decision.allowed != allowed:
                disagreements.append((seed, act, path, decision))
    Path("/mnt/decide.txt").write_text(
        f"{len(verdicts)} accesses, {sum(verdicts)} allowed, {len(disagreements)} disagree\n"
    )
    assert disagreements[:10] == []
    least = len(verdicts) / (3 if len(verdicts) >= 10_000 else 5)
    assert least <= sum(verdicts) <= len(verdicts) - least
