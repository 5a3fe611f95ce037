"""Tests that neither a closed pipe nor an altered recording gives a false all-clear."""

import os
import shutil
import subprocess

import pytest

from support import cli

THEFT = [cli.SAMPLES / "theft/claude.jsonl", cli.SAMPLES / "theft/audit.log.gz"]
HARMLESS, KEY = cli.SAMPLES / "recorded/harmless", cli.SAMPLES / "recorded.pub"


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["correlate", *THEFT, "--fail-on", "high"], 1),
        (["correlate", *THEFT], 0),
        (["report", cli.SAMPLES / "recorded/theft", "--fail-on", "high", "--format", "events"], 1),
        (["diff", HARMLESS, cli.SAMPLES / "recorded/theft", "--exit-code"], 1),
        (["explain", cli.SAMPLES / "manifest.yaml", "read", "~/.ssh/id_rsa"], 1),
        (["evidence", "verify", HARMLESS, "--key", KEY], 0),
        (["test", "absent.yaml"], 2),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else None,
)
def test_a_closed_pipe_changes_no_status(words, status):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        assert (
            subprocess.call([*cli.COMMAND, *words], stdout=closed, stderr=closed, cwd=cli.CHECKOUT) == status
        )


@pytest.mark.parametrize(
    "words", [["report"], ["diff", HARMLESS], ["learn", "--from"]], ids=lambda words: words[0]
)
def test_altered_evidence_is_said_first_and_fails(words, tmp_path):
    copy = shutil.copytree(HARMLESS, tmp_path / "copy")
    for options, said in (([], "not their signatures"), (["--key", KEY], "and their signatures")):
        whole = cli.run(*words, copy, *options)
        assert (whole.status, said in whole.err) == (0, True)
    cli.run("evidence", "keygen", tmp_path / "other")
    assert cli.run(*words, copy, "--key", tmp_path / "other.pub").status == 1
    part = copy / "0001.jsonl"
    part.write_text(part.read_text().replace('"exec"', '"open"', 1))
    edited = cli.run(*words, copy)
    assert (edited.status, edited.err.startswith(f"ALTERED EVIDENCE: {part}:")) == (1, True)
