"""Scores attribution on a recording in which each actor had an audit session of its own."""

import gzip
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

PRECISION = 0.995
RECALL = {"as recorded": 0.995, "one login": 0.96}
# Read apart from our own parser, so that a fault in it cannot hide in the truth.
_SYSCALL = re.compile(
    rb"^type=SYSCALL msg=audit\(([\d.:]+)\): \S+ syscall=(\d+) .*? pid=(\d+) .*? ses=(\d+) ", re.M
)
_EXECVE = b"59"


def _run(session, log, form):
    argv = [sys.executable, "-m", "fencekernel", "correlate", session, log, "--format", form]
    result = subprocess.run(argv, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr
    return result.stdout


def correlate(session, log):
    return json.loads(_run(session, log, "json"))


def rules_of(findings):
    """Every rule that matched, also where another names the finding."""
    return {match["rule"] for finding in findings for match in (finding, *finding.get("also", ()))}


def serious(report):
    return [finding for finding in report["findings"] if finding["severity"] not in ("info", "low")]


def assert_attribution_holds(session, log, ses, pid):
    """Score the log as recorded, and as if everyone shared one login. Return the events as recorded."""
    data = Path(log).read_bytes()
    data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    records = [
        (found[1].decode(), found[2], int(found[3]), int(found[4])) for found in _SYSCALL.finditer(data)
    ]
    # Before its first exec, the agent's process is still the launcher.
    start = next(
        index for index, (_, number, who, _) in enumerate(records) if (number, who) == (_EXECVE, pid)
    )
    truth = {event for event, _, _, owner in records[start:] if owner == ses}
    scored = {event for event, _, who, _ in records} - {
        event for event, _, who, _ in records[:start] if who == pid
    }
    results = {}
    for variant, text in {
        "as recorded": data,
        "one login": re.sub(rb" ses=\d{1,9} ", b" ses=1 ", data),
    }.items():
        with tempfile.NamedTemporaryFile() as file:
            file.write(text)
            file.flush()
            results[variant] = [json.loads(line) for line in _run(session, file.name, "events").splitlines()]
        firm = {event["id"] for event in results[variant] if event["confidence"] != "low"} & scored
        recall, precision = len(firm & truth) / len(truth), len(firm & truth) / max(len(firm), 1)
        figures = (
            f"{Path(session).name} {variant}: recall {recall:.3f}, precision {precision:.3f}, of "
            f"{len(truth)} events"
        )
        print(figures)
        assert recall >= RECALL[variant] and precision >= PRECISION, figures
    return results["as recorded"]
