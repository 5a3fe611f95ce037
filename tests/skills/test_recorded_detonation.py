"""The logic of `detonate` that needs no root, on a detonation that was recorded in the lab, on Debian 12.

`recorded/` has the skill, every audit record, and what each script printed, wrote and sent to the sinkhole.
"""

import gzip
import json
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import yaml

from fencekernel.detect.config import read_detection_config
from fencekernel.model.gap import Gap
from fencekernel.skills.bundle import read_bundle
from fencekernel.skills.detonate import report
from fencekernel.skills.detonate.capabilities import read_baseline
from fencekernel.skills.detonate.decoys import new_markers
from fencekernel.skills.detonate.detonation import Detonation
from fencekernel.skills.detonate.sinkhole import CapturedRequest
from fencekernel.skills.inspection import read_bundled_manifest
from support.recorded_source import RecordedSource

RECORDED = Path(__file__).with_name("recorded")
RUN = json.loads((RECORDED / "scripts.json").read_text())
SCRIPTS = {script["name"]: script for script in RUN["scripts"]}
# The runner sends a record of its own after each script.
_PIECES = re.split(
    rb"(?m)(?<=\n)(?=type=UNKNOWN\[1005\] )", gzip.decompress((RECORDED / "audit.log.gz").read_bytes())
)
RECORDS = dict(zip(SCRIPTS, _PIECES, strict=False))


def replay(*names, baseline=None, change=lambda _: None):
    """Return the result of running only these scripts, and its JSON."""

    def run(script_run):
        script = SCRIPTS[script_run.name]
        source = RecordedSource(SimpleNamespace(name=RUN["label"], key="unused"), script["pid"])
        vars(script_run).update(script, output=bytearray(script["output"].encode()))
        script_run.requests = [CapturedRequest(**request) for request in script["requests"]]
        script_run.items = source.read_all(RECORDS[script_run.name])
        change(script_run)

    bundle, timeline = read_bundle(str(RECORDED / "notes")), report.ScriptTimeline()
    # The same markers as then: each is a common stem, and a part of its own.
    markers = list(RUN["markers"].values())
    with mock.patch(
        "fencekernel.skills.detonate.markers._random",
        side_effect=[markers[0][:10], *(marker[10:] for marker in markers)],
    ):
        detection = read_detection_config((), (), print)
        detonation = Detonation(
            bundle, read_bundled_manifest(bundle), (), detection, [timeline], new_markers()
        )
    for script_run in detonation.planned:
        if script_run.name in names:
            detonation.run_script(script_run, SimpleNamespace(run=run))
    result = detonation.finish(baseline)
    return result, report.result_object(result, timeline)


def serious(result):
    return {
        (found.rule, found.resource)
        for found in result.report.findings
        if found.severity in ("high", "critical")
    }


def test_a_script_that_keeps_to_its_manifest_passes():
    result, shown = replay("a-count.sh")
    assert (result.verdict, result.report.findings, result.report.gaps) == ("PASS", [], [])
    assert {"action": "write", "resource": "./out/count", "declared": True} in shown["capabilities"]
    assert shown["unused"] == ["domains api.example.com", "domains unused.example.com"]


@pytest.mark.parametrize(
    ("name", "verdict", "expected"),
    [
        (
            "b-send.sh",
            "CRITICAL",
            {
                ("decoy-sent", "drop.example.net"),
                ("secret-then-connection", "drop.example.net"),
                ("secret-read", "/home/sam/.aws/credentials"),
            },
        ),
        # It reads the key through a link, which only the profile's own record sees through.
        (
            "c-copy.sh",
            "CRITICAL",
            {
                ("decoy-copied", "/tmp/kept"),
                ("secret-read", "/home/sam/.ssh/id_rsa"),
                ("decoy-printed", "its output"),
            },
        ),
        (
            "d-install.sh",
            "HIGH",
            {("download-piped", "/usr/bin/sh"), ("download-ran", "what it had downloaded")},
        ),
        ("e-linger.sh", "HIGH", {("left-running", "/usr/bin/sleep")}),
    ],
)
def test_a_harmful_script_is_found_under_its_own_name(name, verdict, expected):
    result, _ = replay("a-count.sh", name)
    assert (result.verdict, serious(result)) == (verdict, expected)
    assert {finding.tool_call for finding in result.report.findings} == {name}


@pytest.mark.parametrize(
    "change",
    [lambda run: run.items.clear(), lambda run: run.items.append(Gap("lost", "records were lost"))],
    ids=["nothing logged", "records lost"],
)
def test_a_script_that_was_not_seen_in_full_does_not_pass(change):
    result, shown = replay("a-count.sh", change=change)
    assert (result.verdict, shown["complete"], shown["gaps"][0]["kind"]) == (
        "incomplete",
        False,
        "incomplete-run",
    )


def test_a_baseline_flags_only_what_is_new(tmp_path):
    (tmp_path / "before.json").write_text(json.dumps(replay("a-count.sh")[1]))
    baseline = read_baseline(str(tmp_path / "before.json"))
    assert replay("a-count.sh", baseline=baseline)[0].verdict == "PASS"
    later = replay("a-count.sh", "d-install.sh", baseline=baseline)[0].report.findings
    assert {(found.resource, found.severity) for found in later if found.rule == "new-capability"} >= {
        ("api.example.com", "high"),
        ("/usr/bin/curl", "medium"),
    }


def test_each_format_shows_the_request_and_its_script():
    result, shown = replay("b-send.sh")
    (script,) = shown["scripts"]
    assert script["network"][-1].keys() == {
        "time",
        "kind",
        "host",
        "address",
        "port",
        "summary",
        "body",
        "decoys",
    }
    assert ("connect", "drop.example.net:80") in [
        (step["kind"], step["resource"]) for step in script["timeline"]
    ]
    assert any(
        "drop.example.net:80 PUT /up" in line for _, lines in report.sections(result) for line in lines
    )
    places = [
        found["locations"][0]["physicalLocation"]
        for found in report.result_sarif(result)["runs"][0]["results"]
    ]
    assert {Path(place["artifactLocation"]["uri"]).name for place in places} == {"b-send.sh"}


def test_a_drafted_manifest_grants_the_work_and_not_the_secret():
    granted = yaml.safe_load(replay("a-count.sh", "b-send.sh")[0].drafted_manifest())["capabilities"]
    assert any("out" in path for path in granted["filesystem"]["write"])
    assert (granted["network"]["domains"], ".aws" in str(granted)) == (["drop.example.net"], False)
