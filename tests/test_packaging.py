"""What can be known of the package without installing it. `make lab-package` does the rest."""

import ast
import re
import subprocess
import sys
import tomllib

import pytest
import yaml

from fencekernel import __version__
from fencekernel.cli.tail import tail
from fencekernel.policy.manifest import read_manifest
from fencekernel.policy.options import ResolveOptions
from fencekernel.policy.resolve import resolve
from fencekernel.policy.storage import read_policy, render_policy
from fencekernel.tail.settings import TailSettings
from support import cli
from support.auditlog import Log
from support.story import launch

PACKAGING = cli.CHECKOUT / "packaging"


def test_the_package_has_our_version():
    assert (PACKAGING / "debian/changelog").read_text().startswith(f"fencekernel ({__version__}) ")


def test_everything_imported_is_a_dependency_of_the_package():
    imported = {
        name.partition(".")[0]
        for path in (cli.CHECKOUT / "fencekernel").rglob("*.py")
        # An adapter imports only its own framework, which is an optional extra.
        if path.parent.name != "adapters"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in (
            [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
        )
    } - {*sys.stdlib_module_names, "fencekernel"}
    # dh_python3 makes Depends of these, once they are installed for the build.
    declared = tomllib.loads((cli.CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    imported = {name.partition("_")[0] for name in imported}
    assert imported == {re.match(r"(?:Py)?(\w+)", each)[1].lower() for each in declared}
    assert imported <= set(re.findall(r"python3-(\w+)", (PACKAGING / "debian/control").read_text()))


def test_each_command_has_a_man_page_with_its_options(tmp_path):
    subprocess.run([sys.executable, PACKAGING / "generate.py", tmp_path], check=True)
    page = (tmp_path / "man/fencekernel-tail.1").read_text().replace("\\-", "-")
    assert all(name in page for option in tail.params for name in option.opts if name[0] == "-")
    assert (tmp_path / "man/fencekernel-evidence-verify.1").exists()


def test_the_shipped_settings_are_valid_with_every_example_turned_on(tmp_path):
    text = (PACKAGING / "config.yaml").read_text()
    # `state` applies only to a log file.
    (tmp_path / "all.yaml").write_text(
        re.sub(r"(?m)^#(?=\w)", "", text).replace("source: netlink", "source: file")
    )
    shipped, everything = (
        TailSettings(config=str(path)).with_config()
        for path in (PACKAGING / "config.yaml", tmp_path / "all.yaml")
    )
    assert (shipped.record_max_size, shipped.source, shipped.ocsf_file is not None) == (
        1 << 30,
        "netlink",
        False,
    )
    keys = yaml.safe_load((tmp_path / "all.yaml").read_text()).keys() - {"schema"}
    assert len(keys) == 14 and all(getattr(everything, key) for key in keys)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("hold: 1\nsorce: file\n", ":2: unknown key 'sorce'\n  did you mean 'source'"),
        ("\nsource: bpf\n", ":2: source cannot be 'bpf'\n  did you mean 'ebpf'"),
        ("record: [a, b]\n", ":1: record must be text, not a list"),
        ("record_max_age: 90\n", ":1: record_max_age: '90' is not an age"),
        ("schema: 2\n", ":1: this fencekernel reads settings of schema 1"),
        ("- a\n", ":1: the file must be a mapping"),
    ],
)
def test_a_bad_setting_is_named_by_its_line(text, said, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    result = cli.spawn("tail", "-", "--config", tmp_path / "c.yaml", input=b"")
    assert (result.status, f"c.yaml{said}" in result.err) == (2, True), result.err


def test_settings_apply_from_their_own_folder_and_the_command_line_wins(tmp_path):
    (tmp_path / "c.yaml").write_bytes(
        "\ufeffsource: netlink\r\nprofile: other\r\nrecord: kept\r\nsession:\r\n".encode()
    )
    log = Log()
    launch(log, "skill"), launch(log, "other")
    result = cli.spawn(
        "tail", "-", "--config", tmp_path / "c.yaml", "--profile", "skill", input=log.text.encode()
    )
    assert (result.status, [path.name[:6] for path in (tmp_path / "kept").iterdir()]) == (0, ["skill-"]), (
        result.err
    )


def test_an_installed_policy_reads_back_whole(tmp_path):
    (tmp_path / "m.yaml").write_text(
        "name: a\nruntimes: [python, git, claude-code]\ncapabilities:\n"
        '  filesystem: {read: ["./é?/**/*.md"], unprotect: ["./.git/config"], write: ["./**"]}\n'
        '  network: {enabled: true, domains: [example.com], addresses: ["192.0.2.0/24", "[::1]:80"]}\n'
    )
    policy = resolve(
        read_manifest(str(tmp_path / "m.yaml")),
        ResolveOptions("/srv/w\udcff", "/home/sam", "/usr/bin/env", True),
    )
    (tmp_path / "a.policy").write_text(render_policy(policy))
    # Only compiling the profile needs these.
    policy.warnings, policy.missing_folders = [], []
    assert vars(read_policy(str(tmp_path / "a.policy"))) == vars(policy.with_rules(policy.rules))
    assert policy.addresses and policy.domains and policy.exemptions and policy.tool_rules
