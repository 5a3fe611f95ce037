import json

import jsonschema
import pytest
import yaml

from fencekernel.model.errors import InputError
from fencekernel.policy.manifest import KEYS, NOTES, parse_manifest, read_manifest
from fencekernel.policy.runtimes import nameable
from support import cli

GOOD = 'name: a\ncapabilities:\n  filesystem:\n    read: ["./é/**"]\n'
BOMB = "name: a\nauthor:\n  a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


def texts(manifest, name):
    return [entry.text for entry in manifest[name]]


@pytest.mark.parametrize(
    "data",
    [
        GOOD.encode(),
        GOOD.encode("utf-8-sig"),
        GOOD.encode("utf-16"),
        GOOD.replace("\n", "\r\n").encode(),
        GOOD.replace('["./é/**"]', "./é/**").encode(),
        f"---\n{GOOD}    write:\n  network:\nversion: 1.0\n...\n".encode(),
        json.dumps(yaml.safe_load(GOOD)).encode(),
        f"{GOOD.replace('[', '&r [')}    write: *r\n".encode(),
    ],
)
def test_a_manifest_as_people_save_it(data, tmp_path):
    (tmp_path / "m").write_bytes(data)
    assert texts(read_manifest(str(tmp_path / "m")), "read") == ["./é/**"]


@pytest.mark.parametrize(
    ("text", "where", "says"),
    [
        (GOOD.replace("read", "raed"), "m:4:", "did you mean 'read'?"),
        (GOOD + "network: {enabled: true}\n", "m:5:", "did you mean 'capabilities.network'?"),
        (GOOD + "    read: [x]\n", "m:5:", "line 4"),
        (GOOD + "    write: {a: b}\n", "m:5:", "a list of text"),
        (GOOD + "    write: [~]\n", "m:5:", "quotes"),
        (GOOD + "    write: [7]\n", "m:5:", "a list of text"),
        (GOOD + '    write: ["a\\n/** rw,"]\n', "m:5:", "line break"),
        (GOOD + "    write: [*.log]\n", "m:5:", "not valid YAML"),
        (GOOD + "  network: {enabled: perhaps}\n", "m:5:", "true or false"),
        (GOOD + "  process: [git]\n", "m:5:", "must be a mapping"),
        (GOOD + "schema: 2\nnovelty: 1\n", "m:5:", "upgrade"),
        (GOOD + "---\nname: b\n", "m:6:", "second YAML document"),
        (GOOD + "runtimes: [pyhton]\n", "m:5:", "did you mean 'python'?"),
        (GOOD + '    write: ["${HOMES}/x"]\n', "m:5:", "${workspace}"),
        (GOOD + '    unprotect: ["./*/config"]\n', "m:5:", "wildcard"),
        ("name: My Skill!\n", "m:1:", "--name my-skill"),
        ("name: unconfined\n", "m:1:", "--name"),
        ("name: !!python/object/apply:os.system [id]\n", "m:1:", "must be text"),
        ("version: '1'\n", "m:1:", "no name"),
        ("just words\n", "m:1:", "is not a manifest"),
        ("# nothing\n", "m:", "is empty"),
        (BOMB, "m:", "aliases"),
        ("name: &a [*a]\n", "m:1:", "aliases"),
        ("name: " + "[" * 100_000, "m:1:", "nest"),
        ("#" * 2_000_000, "m:", "larger than"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_manifest_is_exit_2_with_file_line_and_mend(text, where, says, tmp_path):
    (tmp_path / "m").write_text(text)
    result = cli.run("compile-apparmor", tmp_path / "m", "--binary", "/bin/sh")
    assert (result.status, result.out) == (2, "")
    assert f"{tmp_path}/{where}" in result.err and says in result.err


def test_the_universal_skill_format():
    manifest = parse_manifest(
        """
name: weather
version: 1.2.0
platforms: [any]
author: {name: Example}
permissions:
  files: {read: [in.json], write: [out.json], deny_write: [MEMORY.md]}
  network: {allow: [api.example.com], deny: "*"}
  shell: false
requires: {binaries: [jq], min_runtime_version: "1"}
risk_tier: L1
""",
        "m",
    )
    names = ("read", "write", "deny_write", "domains", "execute", "shell")
    assert [texts(manifest, name) for name in names] == [
        ["in.json"],
        ["out.json"],
        ["MEMORY.md"],
        ["api.example.com"],
        ["jq"],
        [],
    ]
    assert manifest["network"]


def test_the_json_schema_has_the_keys_that_the_reader_has():
    schema = cli.run("init", "--schema").json

    def keys(node, prefix=""):
        for name, child in node["properties"].items():
            yield from keys(child, f"{prefix}{name}.") if "properties" in child else [prefix + name]

    assert set(keys(schema)) == {*KEYS, *NOTES}
    assert schema["$defs"]["runtime"]["enum"] == nameable()
    for text in (cli.run("init", "-").out, (cli.SAMPLES / "manifest.yaml").read_text(), GOOD):
        jsonschema.validate(yaml.safe_load(text), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(GOOD.replace("read", "raed")), schema)


def test_init_writes_a_valid_starter_and_never_over_a_file(tmp_path):
    assert cli.run("init", tmp_path / "m.yaml", "--name", "123").status == 0
    assert cli.run("check", tmp_path / "m.yaml", "--strict", "--workspace", tmp_path).status == 0
    assert cli.run("init", tmp_path / "m.yaml").status == 2
    assert texts(read_manifest(str(tmp_path / "m.yaml")), "name") == ["123"]


def test_a_file_that_is_not_text_is_refused_with_its_line(tmp_path):
    (tmp_path / "m").write_bytes(GOOD.encode("latin-1"))
    with pytest.raises(InputError, match="m:4: is not UTF-8"):
        read_manifest(str(tmp_path / "m"))
