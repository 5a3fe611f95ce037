"""Keeps the result of every run of a part, decides what need not run again, and writes the summary."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass

from host.checkout import locked
from host.parts import MAX_MINUTES


@dataclass(frozen=True)
class Result:
    part: str
    suite: str
    commit: str
    dirty: bool
    passed: bool
    seconds: float
    # The counts of tests, or why the part did not finish.
    detail: str


def read(folder):
    """Return the results kept in `folder`, oldest first."""
    results = []
    with suppress(FileNotFoundError):
        for line in (folder / "results.jsonl").read_text().splitlines():
            # A line that a crash cut short only makes its part run again.
            with suppress(ValueError, TypeError):
                results.append(Result(**json.loads(line)))
    return results


def record(folder, result):
    """Add `result` to results.jsonl, and write summary.txt again."""
    with locked(folder / "results.lock"):
        with open(folder / "results.jsonl", "a+") as file:
            file.seek(0)
            if file.read()[-1:] not in ("", "\n"):
                file.write("\n")
            file.write(json.dumps(asdict(result)) + "\n")
        latest = {(kept.suite, kept.part): kept for kept in read(folder)}
        (folder / "summary.new").write_text(table(latest[key] for key in sorted(latest)))
        (folder / "summary.new").replace(folder / "summary.txt")


def earlier_pass(results, part, suite, revision):
    """Return the result that lets this part be skipped, or None if it must run."""
    if revision.dirty:
        return None
    for result in reversed(results):
        if (result.part, result.suite, result.commit, result.dirty) == (part, suite, revision.commit, False):
            return result if result.passed else None
    return None


def table(results):
    rows = [("part", "suite", "result", "commit", "minutes", "detail")]
    for result in results:
        commit = result.commit[:7] + ("-dirty" if result.dirty else "")
        detail = result.detail
        if result.seconds > MAX_MINUTES * 60:
            detail += f"; over {MAX_MINUTES} minutes, so split it"
        outcome = "passed" if result.passed else "FAILED"
        rows.append((result.part, result.suite, outcome, commit, f"{result.seconds / 60:.1f}", detail))
    return "".join("{:22} {:9} {:7} {:14} {:>7}  {}\n".format(*row) for row in rows)
