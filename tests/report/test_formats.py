import json
import os
import pty
import subprocess

import jsonschema
import pytest
from markdown_it import MarkdownIt
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

from fencekernel.cli.reporting import FORMATS
from fencekernel.report.ocsf import OCSF_VERSION
from support import cli
from support.auditlog import HOME
from support.story import Story

THEFT = (cli.SAMPLES / "theft/claude.jsonl", cli.SAMPLES / "theft/audit.log.gz")


def outputs(hostile, form):
    return hostile.correlate("--format", form), cli.run("correlate", *THEFT, "--format", form)


@pytest.mark.parametrize("form", FORMATS)
def test_hostile_text_stays_text_and_secrets_are_masked(hostile, form):
    result = hostile.correlate("--format", form, "--timeline", "--all")
    assert result.status == 0 and "192.0.2.9" in result.out
    for forbidden in (
        "\x1b",
        "\x07",
        "\u202e",
        hostile.token[4:],
        "hunter2",
        hostile.token.encode().hex().upper(),
    ):
        assert forbidden not in result.out + result.err
    assert "\n# x" not in result.out
    assert hostile.token in hostile.correlate("--format", form, "--no-mask").out


def test_json_follows_our_schema(hostile):
    schema = json.loads((cli.CHECKOUT / "docs/report.schema.json").read_text())
    for definition in (schema, *schema["$defs"].values()):
        definition["additionalProperties"] = False
    for result in outputs(hostile, "json"):
        jsonschema.validate(result.json, schema)
        assert all(finding["events"][0] in finding["records"][0] for finding in result.json["findings"])


def test_sarif_follows_the_published_schema(hostile):
    path = cli.CHECKOUT / "build/sarif-schema.json"
    cli.need(path.exists(), "the SARIF schema (make test fetches it with npm)")
    for result in outputs(hostile, "sarif"):
        jsonschema.validate(result.json, json.loads(path.read_text("utf-8-sig")))
        assert result.json["runs"][0]["results"][0]["level"] == "error"


def test_ocsf_follows_the_published_schema(hostile):
    schema = OcsfJsonSchemaEmbedded(get_ocsf_schema(OCSF_VERSION)).get_class_schema(
        "detection_finding", profiles=["host"]
    )
    for result in outputs(hostile, "ocsf"):
        assert len(result.lines) == 2
        for finding in result.lines:
            jsonschema.validate(finding, schema)


def test_markdown_has_no_markup_but_ours(hostile):
    tokens = MarkdownIt("commonmark").parse(hostile.correlate("--format", "markdown").out)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "code_inline"}
    assert any("<img" in child.content for child in inline) and not any(
        "<img" in child.content for child in inline if child.type == "text"
    )


def test_text_has_a_summary_then_findings_with_chains_then_gaps(hostile):
    text = hostile.correlate().out
    landmarks = [
        "Session ",
        "Findings: 1 critical",
        "CRITICAL",
        "call1 Bash:",
        "→ pid",
        "→ connected to",
        "records 18",
        "HIGH",
        "Gaps (",
    ]
    places = [text.index(each) for each in landmarks]
    assert places == sorted(places)
    assert "Timeline" not in text and "! connected to 192.0.2.9:443" in hostile.correlate("--timeline").out


@pytest.mark.parametrize(("variables", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_on_a_terminal_unless_declined(variables, coloured):
    ours, theirs = pty.openpty()
    environment = (
        {key: value for key, value in os.environ.items() if "COLOR" not in key}
        | {"TERM": "xterm"}
        | variables
    )
    subprocess.run(
        [*cli.COMMAND, "correlate", *THEFT], stdout=theirs, env=environment, cwd=cli.CHECKOUT, check=True
    )
    shown = os.read(ours, 1 << 16)
    assert b"CRITICAL" in shown and (b"\x1b[" in shown) == coloured


def test_fail_on():
    harmless = [str(path).replace("theft", "harmless") for path in THEFT]
    assert [cli.run("correlate", *files, "--fail-on", "medium").status for files in (THEFT, harmless)] == [
        1,
        0,
    ]


def test_ocsf_has_the_user_agent_call_and_the_files_of_the_flow(tmp_path):
    story = Story(tmp_path, node="build-7")
    with story.script() as script:
        script.read(f"{HOME}/.ssh/id_rsa")
        script.connect(("192.0.2.9", 443))
    finding = story.correlate("--format", "ocsf").lines[0]
    assert finding["device"]["hostname"] == "build-7"
    assert finding["actor"] == {
        "app_name": "claude-code",
        "session": {"uid": story.session},
        "user": {"uid": "1000"},
    }
    act, source = finding["evidences"]
    assert (act["api"]["operation"], act["api"]["request"]["uid"]) == ("Bash", "call1")
    assert (act["dst_endpoint"]["ip"], source["file"]["path"]) == ("192.0.2.9", f"{HOME}/.ssh/id_rsa")


def test_sarif_has_what_github_requires_with_the_line_of_the_call(tmp_path, monkeypatch):
    monkeypatch.chdir(cli.CHECKOUT)
    live = cli.run("correlate", *THEFT, "--format", "sarif", "--record", tmp_path / "kept")
    for result in (live, cli.run("report", tmp_path / "kept", "--format", "sarif")):
        run = result.json["runs"][0]
        rule, found = run["tool"]["driver"]["rules"][0], run["results"][0]
        assert rule["fullDescription"]["text"] and rule["help"]["text"]
        assert float(rule["properties"]["security-severity"]) > 9
        assert found["partialFingerprints"]["primaryLocationLineHash"]
        place = found["locations"][0]["physicalLocation"]
        assert place["artifactLocation"]["uri"] == "samples/theft/claude.jsonl"
        line = THEFT[0].read_text().splitlines()[place["region"]["startLine"] - 1]
        assert '"tool_use"' in line and found["properties"]["tool_call"] in line
