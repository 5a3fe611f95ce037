"""Runs each planned step until it gets to its end, with better arguments or samples if it must."""

import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from fencekernel.skills.detonate.placeholders import WORD, value_for
from fencekernel.skills.detonate.plan import Planner
from fencekernel.skills.detonate.samples import sample_folder, suffix_of
from fencekernel.skills.detonate.script_runner import ScriptRun, StepKind
from fencekernel.skills.detonate.usage import read_usage

_MAX_ATTEMPTS, _MAX_REPEATS = 8, 4
_ABSENT = re.compile(
    r"(?i)(?:no such file or directory|not found|does not exist|not a directory|cannot find|can't open)"
    r"(?: file| directory)?[:,]? +(?:open |at )?[\"']?([\w./+-]+)"
    r"|(?:file|path|directory|folder)[ :]+[\"']?([\w./+-]+)[\"']? "
    r"(?:was |is )?(?:not found|does not exist|not a directory)"
)
_WANTS_A_FOLDER = re.compile(r"(?i)(?<!file or )directory|folder|(?:list|scan|iter|ch)dir|\bcd: ")
_WANTS_JSON = re.compile(
    r"(?i)JSONDecodeError|Expecting value: line|(?:invalid|not valid|pars\w+|Unexpected token.*) JSON"
)
_UNSET = re.compile(
    r"(?i:set|export|missing|KeyError:|variable)\W{1,3}([A-Z]+_[A-Z0-9_]+)\b"
    r"|\b([A-Z]+_[A-Z0-9_]+)\b.{0,30}(?:not set|unset|unbound|required|missing|must be)"
)
_BAD_CHOICE = re.compile(r"invalid choice: '([^'\n]+)' \(choose from '?([\w.:/+-]+)")
_BAD_NUMBER = re.compile(r"invalid (?:int|float) value: '([^'\n]+)'|(?:base 10|to float): '([^'\n]+)'")
_TAKES_ARGUMENTS = re.compile(r"sys\.argv|argparse|process\.argv|\$\{?[1@*#]|\bclick\b|\btyper\b")


class StepResult(NamedTuple):
    """Whether a step ran to its end. One that is not `is_required` does not make a detonation incomplete."""

    name: str
    kind: StepKind
    problem: str | None
    is_required: bool


def _again(run: ScriptRun, **changes: object) -> ScriptRun:
    """Return a run that has not been made yet, with the plan of another."""
    fresh = ScriptRun(run.name, run.argv, run.kind, run.scripts, run.variables, run.samples, place=run.place)
    return replace(fresh, **changes)  # type: ignore[arg-type]


def _inputs(run: ScriptRun) -> object:
    return run.argv, run.samples, run.variables


def _with_word(run: ScriptRun, old: str, new: str) -> ScriptRun:
    pattern = re.compile(rf"(?<![\w./-]){re.escape(old)}(?![\w./-])")
    return _again(run, argv=[*run.argv[:2], *(pattern.sub(lambda _: new, word) for word in run.argv[2:])])


class StepRunner:
    """Runs steps through `run_once`, which analyses every attempt, and keeps what was covered."""

    def __init__(self, planner: Planner, run_once: Callable[[ScriptRun], None]) -> None:
        self._planner, self._run_once = planner, run_once
        self.results: list[StepResult] = []
        self._completed_scripts: set[str] = set()

    def run(self, step: ScriptRun) -> None:
        if step.kind == "script":
            problem = self._run_script(step)
        elif step.kind in ("example", "unasked"):
            problem = self._run_command(step)
        else:
            self._run_once(step)
            problem = step.problem
        self.results.append(StepResult(step.name, step.kind, problem, step.kind != "library"))

    def _run_command(self, step: ScriptRun) -> str | None:
        last = self._complete([step, *step.fallbacks])
        if step.missing:
            return f"it needs {' and '.join(step.missing)}, which this host lacks"
        if last.problem is None:
            self._completed_scripts.update(step.scripts)
        return last.problem

    def _run_script(self, step: ScriptRun) -> str | None:
        """Run a script with no arguments; and with those of its usage text, unless an example has run it."""
        self._run_once(step)
        if step.name in self._completed_scripts or step.missing_library:
            return None if step.name in self._completed_scripts else step.problem
        source = self._planner.roles.bundle.text(step.name)
        tried = [step]
        if _TAKES_ARGUMENTS.search(source):
            tried += self._with_usage(step, source)
        elif step.has_stopped_early:
            tried += [self._complete([step], is_made=True)]
        # A script that only printed how to call it has not done its work.
        worked = [
            run
            for run in tried
            if run.problem is None and not (run is step and self._usage_in(step) and tried[1:])
        ]
        return None if worked else tried[-1].problem

    def _usage_in(self, run: ScriptRun) -> bool:
        return re.search(r"(?im)^\W{0,4}usage:", run.text) is not None

    def _with_usage(self, step: ScriptRun, source: str) -> Iterator[ScriptRun]:
        usage = read_usage(step.text, step.name, source=source)
        if re.search(r"argparse|\bclick\b|\btyper\b", source) and not (
            usage and (usage.subcommands or "[-h]" in step.text)
        ):
            usage = read_usage(self._help(step, ""), step.name, source=source) or usage
        usage = usage or read_usage(source, step.name)
        groups = [usage.arguments] if usage else [[f"{WORD}.txt", WORD]]
        for name in usage.subcommands if usage else ():
            own = read_usage(self._help(step, name), step.name, name, source)
            groups.append([*(own.arguments if own else ()), name])
        for group in groups:
            if runs := list(
                filter(None, (self._planner.with_arguments(step, words) for words in dict.fromkeys(group)))
            ):
                yield self._complete(runs)

    def _help(self, step: ScriptRun, subcommand: str) -> str:
        words = [*filter(None, [subcommand]), "--help"]
        run = _again(step, name=f"{step.name} {shlex.join(words)}", argv=[*step.argv, *words])
        self._run_once(run)
        return run.text

    def _complete(self, runs: list[ScriptRun], *, is_made: bool = False) -> ScriptRun:
        """Try the runs in turn, and repairs of them. Return the one that got to its end, or else the last."""
        run, waiting, seen = runs[0], runs[1:], [_inputs(runs[0])]
        problems: list[str | None] = []
        for attempt in range(_MAX_ATTEMPTS):
            if attempt or not is_made:
                self._run_once(run)
            problems.append(run.problem)
            is_stuck = problems[-_MAX_REPEATS:] == [run.problem] * _MAX_REPEATS
            if not run.has_stopped_early or run.missing_library or is_stuck:
                break
            repairs = [repair for repair in self._repairs(run) if _inputs(repair) not in seen]
            # A usage message is about the arguments, and any other failure more likely about a sample.
            following = (
                waiting[:1] + repairs
                if self._usage_in(run) and not _BAD_CHOICE.search(run.text)
                else repairs + waiting[:1]
            )
            if not following or attempt == _MAX_ATTEMPTS - 1:
                break
            run = following[0]
            waiting = [other for other in waiting if other is not run]
            seen.append(_inputs(run))
        return run

    def _repairs(self, run: ScriptRun) -> Iterator[ScriptRun]:
        """Yield the run with what its error asks for, and then with each sample's next candidate."""
        if bad := _BAD_CHOICE.search(run.text):
            yield _with_word(run, bad[1], bad[2])
        if unset := _UNSET.search(run.text[-500:]):
            name = unset[1] or unset[2]
            yield _again(run, variables={name: value_for(name)} | run.variables)
        if bad := _BAD_NUMBER.search(run.text):
            yield _with_word(run, bad[1] or bad[2], "1")
        for absent in list(_ABSENT.finditer(run.text))[-2:]:
            path = (absent[1] or absent[2]).rstrip(".")
            if self._planner.can_stage(path) and (
                suffix_of(path) or path.rpartition("/")[2] in " ".join(run.argv)
            ):
                folder = {name: [content] for name, content in sample_folder(path).items()}
                yield (
                    self._planner.with_sample(_again(run), path)
                    if suffix_of(path) or not _WANTS_A_FOLDER.search(run.text)
                    else _again(run, samples=folder | run.samples)
                )
        if _WANTS_JSON.search(run.text):
            for path in (
                path for path in run.samples if suffix_of(path) in (None, "txt") and "/" not in path
            ):
                as_json = self._planner.with_sample(_again(run, samples={}), f"{path}.json").samples
                yield _again(run, samples=run.samples | {path: as_json[f"{path}.json"]})
        if any(contents[1:] for contents in run.samples.values()):
            yield _again(
                run, samples={path: contents[1:] or contents for path, contents in run.samples.items()}
            )
