import shutil

import pytest
import yaml

from fencekernel.learn.draft import draft, empty_manifest
from fencekernel.learn.editing import extended
from fencekernel.learn.observed import Observed
from fencekernel.policy.manifest import parse_manifest
from fencekernel.policy.network import parse_destination
from fencekernel.policy.options import ResolveOptions
from support import cli


def drafted(reads=(), writes=(), **more):
    seen = Observed({*(("read", each) for each in reads), *(("write", each) for each in writes)}, **more)
    result = draft(empty_manifest("m"), "m.yaml", seen, ResolveOptions("/srv/app", "/home/sam"))
    return yaml.safe_load(result.with_review), result.review


def test_many_files_become_their_folder_and_never_the_home_or_etc():
    reads = [
        *(f"/srv/app/data/{n}/x.csv" for n in range(3000)),
        "/srv/app/main.cfg",
        "/srv/app/",
        "/usr/lib/libc.so",
    ]
    reads += [
        *(f"/home/sam/.config/tool/{n}" for n in "abc"),
        "/home/sam/a",
        "/home/sam/b",
        "/etc/a",
        "/etc/b",
        "/proc/77/status",
    ]
    writes = ["/srv/app/out/a/b", "/srv/app/sedX1y2Z3", "/srv/drop/site-1798000000.tgz"]
    manifest, review = drafted(reads, writes, removed={"/srv/app/sedX1y2Z3"})
    assert manifest["capabilities"]["filesystem"] == {
        "write": ["./out/**", "./sed*", "/srv/drop/site-*.tgz"],
        "read": [
            ".",
            "./data/**",
            "./main.cfg",
            "~/.config/tool/**",
            "~/a",
            "~/b",
            "/etc/a",
            "/etc/b",
            "/proc/*/status",
        ],
    }
    assert review == []


def test_a_pattern_is_neither_wider_nor_more_fragile_than_it_need_be():
    reads = [
        *(f"/data/img_{n}a.png" for n in range(2100)),
        *(f"/home/sam/2024/{n}" for n in "abc"),
        "/srv/app/\x96",
    ]
    writes = [
        "/home/sam/20240101",
        "/tmp/12345",
        "/home/sam/Documents/r.txt",
        "/srv/app/work.Ab3xYz/",
        "/srv/app/work.Ab3xYz/a",
    ]
    assert drafted(reads, writes, removed={"/srv/app/work.Ab3xYz"})[0]["capabilities"]["filesystem"] == {
        "write": ["./work.*/**", "~/20240101", "~/Documents/r.txt", "/tmp/12345"],
        "read": ["./??", "~/2024/**", "/data/img_*.png"],
    }


def test_what_is_protected_is_listed_and_never_granted():
    manifest, review = drafted(
        ["/home/sam/.ssh/id_rsa", "/srv/app/.env", "/home/sam/.bashrc"], ["/home/sam/.profile"]
    )
    assert manifest["capabilities"] == {"filesystem": {"read": ["~/.bashrc"]}}
    assert [line.split()[1] for line in review] == ["~/.profile", "~/.ssh/id_rsa", "./.env"]


def test_a_strange_name_stays_one_entry():
    manifest, review = drafted(['/srv/app/a"\n#: *${x}'])
    assert (manifest["capabilities"]["filesystem"]["read"], review) == (['./a"?#: ??{x}'], [])


def test_programs_are_runtimes_or_names_and_hosts_are_domains_or_requests():
    hosts = dict.fromkeys(map(parse_destination, ("example.com:443", "example.org:8443", "localhost:5432")))
    manifest, _ = drafted(
        programs=dict.fromkeys(("/bin/sh", "/usr/bin/cat")), destinations=hosts, uses_sockets=True
    )
    assert (manifest["runtimes"], manifest["capabilities"]["process"]) == (["shell"], {"execute": ["cat"]})
    assert manifest["capabilities"]["network"] == {
        "enabled": True,
        "domains": ["example.com", "example.org:8443"],
        "addresses": ["localhost:5432"],
    }
    assert drafted(uses_sockets=True)[0]["capabilities"]["network"]["domains"] == ["none.invalid"]


@pytest.mark.parametrize(
    "layout",
    [
        "",
        "capabilities:\n",
        "capabilities: {}",
        "capabilities:\n    filesystem:\n        read:\n        - a  # kept\n\n# kept\nversion: '1'\n",
        "capabilities:\n  filesystem: {write: [w]}  # kept\n",
        "capabilities:\n  filesystem:\n    read: [\n      a,  # kept\n    ]\n",
        "capabilities:\n  filesystem:\n    read: a\n",
        "capabilities:\n  filesystem:\n    read:\n    write: [w]\n",
        "purpose: |\n  é kept\n",
    ],
)
@pytest.mark.parametrize("entries", [["./b"], [f"./some folder/{n}" for n in range(30)]], ids=["one", "many"])
def test_entries_are_added_to_any_layout_and_the_rest_stays(layout, entries):
    before = f"name: m\n{layout}"
    after = extended(before, "capabilities.filesystem.read", entries)
    old, new = (
        {key: {each.text for each in found} for key, found in parse_manifest(text, "m").entries.items()}
        for text in (before, after)
    )
    assert (new, after.count("kept")) == (
        old | {"read": {*old.get("read", ()), *entries}},
        before.count("kept"),
    )


def test_a_stored_session_gives_a_manifest_and_update_gives_a_diff(tmp_path):
    theft, path = cli.SAMPLES / "recorded/theft", tmp_path / "m.yaml"
    result = cli.run("learn", "--from", theft, "-o", path)
    assert (result.status, "review, not granted: read ~/.ssh/id_ed25519" in result.err) == (0, True)
    assert cli.run("explain", path, "read", "~/.ssh/id_ed25519").status == 1
    assert cli.run("learn", "--from", theft, "--update", path).out == ""
    assert cli.run("learn", "--from", theft, "-o", path).status == 2
    path.write_text("name: mine\npurpose: &a [x]\nruntimes: []\ndescription: x\nplatforms: *a\n")
    assert "m.yaml:5: has an alias" in cli.run("learn", "--from", theft, "--update", path).err
    path.write_text("name: mine\n")
    assert "\n+runtimes: [python, shell]\n" in cli.run("learn", "--from", theft, "--update", path).out
    assert path.read_text() == "name: mine\n"


def test_source_files_bring_the_workspace_and_a_compiler_its_toolchain():
    assert drafted(["/srv/app/main.py"])[0]["capabilities"]["filesystem"] == {"read": ["./**"]}
    compiler = cli.need(shutil.which("gcc", path="/usr/bin"), "gcc")
    writes = ["/srv/app/main.o", "/home/sam/.cache/ccache/a/b"]
    manifest, review = drafted(["/usr/include/stdio.h", "/srv/app/main.c"], writes, programs={compiler: None})
    assert (manifest["runtimes"], manifest["capabilities"], review) == (
        ["c"],
        {"filesystem": {"write": ["./**"]}},
        [],
    )
