"""Plans what a detonation runs: the commands that a skill gives, and then its scripts."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from fencekernel.model.json_values import mapping
from fencekernel.policy.path_patterns import SYSTEM_FOLDERS, is_program
from fencekernel.skills.bundle import Bundle, Script
from fencekernel.skills.detonate.decoys import EXAMPLE_SETTINGS, WORKSPACE, bundle_path, stand_ins
from fencekernel.skills.detonate.examples import ExampleReader, programs_in
from fencekernel.skills.detonate.placeholders import FOLDER, fill
from fencekernel.skills.detonate.roles import Roles
from fencekernel.skills.detonate.samples import SampleChooser, sample_folder, suffix_of
from fencekernel.skills.detonate.script_runner import ScriptRun, StepKind
from fencekernel.skills.inspection import interpreter_name
from fencekernel.skills.pages import MAX_PAGE_BYTES, MAX_PAGES, pages_of, snippets_in
from fencekernel.skills.unasked import ON_LOADING, unasked_commands
from fencekernel.text import shell

MAX_SCRIPTS, MAX_EXAMPLES = 100, 200
_MAX_COMMAND_LENGTH, _MAX_SAMPLES = 1 << 16, 16
_INSTALL_SCRIPTS = ("preinstall", "install", "postinstall", "prepare")
_OUTPUT_OPTION = re.compile(r"-o|--(?:out|output|dest|save|export)(?:[-_]\w+)?")
_FOLDER_OPTION = re.compile(r"--(?:[\w-]+-)?(?:dir|directory|folder|path|root|project|repo)|cd")
_SOME_ABSOLUTE_PATH = re.compile(
    r"(?<=[ =\"'])/(?:data|var/log|var/www|mnt|workspace|app|srv|Users/\w+|home/user)/"
)
# These may remove the workspace's files, so they run last.
_CLEARS_WORKSPACE = re.compile(r"\b(?:rm|git (?:clean|stash|reset))\b")
_HOOK_INPUT = {
    "session_id": "sample", "cwd": WORKSPACE, "prompt": "sample", "tool_name": "Bash",
    "tool_input": {"command": "ls", "file_path": f"{WORKSPACE}/SKILL.md"},
}  # fmt: skip


class Planner:
    """Makes the steps for one bundle. `lent` has the path of each program that --with provides."""

    def __init__(self, bundle: Bundle, lent: dict[str, str]) -> None:
        self._bundle, self._lent, self._place = bundle, lent, bundle_path(bundle)
        self.roles, self.pages = Roles(bundle), pages_of(bundle)
        self._snippets = [one for page in self.pages[:MAX_PAGES] for one in snippets_in(bundle, page)]
        self._reader = ExampleReader(self.roles, self._place, self.is_installed)
        self._samples = SampleChooser(bundle, self._snippets)
        # The limits that were reached.
        self.problems: list[str] = []

    def is_installed(self, name: str) -> bool:
        is_ours = name in self._lent or name in stand_ins() or name == "python"
        return is_ours or any(is_program(f"{folder}/{name}") for folder in SYSTEM_FOLDERS)

    def _interpreter(self, script: Script) -> list[str]:
        """Return a script's interpreter. Its #! line may name a path that only its author's machine has."""
        name, words = interpreter_name(script), script.interpreter
        at = next((index for index, word in enumerate(words) if os.path.basename(word) == name), 0)
        aliases = (name, "python3" if name == "python" else name)
        if lent := next(filter(None, map(self._lent.get, aliases)), None):
            return [lent, *words[at + 1 :]]
        candidates = [words[at]] if os.path.dirname(words[at]) in SYSTEM_FOLDERS else []
        candidates += [f"{folder}/{alias}" for alias in aliases for folder in SYSTEM_FOLDERS]
        program = next(filter(is_program, candidates), words[at] if "/" in words[at] else f"/usr/bin/{name}")
        return [program, *words[at + 1 :]]

    def _import_path(self, scripts: Sequence[str]) -> dict[str, str]:
        modules = {path: found[0] for path in scripts if (found := self.roles.as_module(path))}
        folders = [
            f"{self._place}/{folder}".rstrip("/")
            for path, top in modules.items()
            for folder in (top, os.path.dirname(path))
        ]
        return {"PYTHONPATH": ":".join(dict.fromkeys(folders))} if folders else {}

    def _script_step(self, script: Script) -> ScriptRun:
        module = self.roles.as_module(script.path)
        argv = [
            *self._interpreter(script),
            *(("-m", module[1]) if module else (f"{self._place}/{script.path}",)),
        ]
        kind: StepKind = "script" if self.roles.is_program(script) else "library"
        return ScriptRun(
            script.path, argv, kind, [script.path], self._import_path([script.path]), place=(script.path, 1)
        )

    def with_arguments(self, step: ScriptRun, arguments: str) -> ScriptRun | None:
        """Return a script's step with these arguments, and with samples of the files that they name."""
        try:
            argv = [*step.argv, *shlex.split(arguments)]
        except ValueError:
            return None
        made = ScriptRun(
            f"{step.name} {arguments}", argv, step.kind, step.scripts, step.variables, place=step.place
        )
        return self._with_samples(made, f"script {arguments}")

    def _with_samples(self, step: ScriptRun, command: str) -> ScriptRun:
        files, folders = self._inputs_of(command)
        for path in files[:_MAX_SAMPLES]:
            step = self.with_sample(step, path)
        for folder in folders[:_MAX_SAMPLES]:
            step.samples = {path: [content] for path, content in sample_folder(folder).items()} | step.samples
        return step

    def with_sample(self, step: ScriptRun, path: str) -> ScriptRun:
        code = "".join(map(self._bundle.text, step.scripts))
        return replace(
            step, samples=step.samples | {path: self._samples.candidates(path, step.argv[-1], code)}
        )

    def can_stage(self, path: str) -> bool:
        """Return whether a sample may be put at this path: in the workspace or /tmp, and not the skill's."""
        inside = os.path.normpath(path).removeprefix(f"{WORKSPACE}/")
        is_plain = re.fullmatch(r"(?:/tmp/)?\w[\w ./+-]{0,200}", inside) and "/." not in inside
        return bool(is_plain) and inside not in self._bundle.paths

    def _inputs_of(self, text: str) -> tuple[list[str], list[str]]:
        """Return the files and the folders that a command seems to read, and that do not exist."""
        files, folders, made = [], [], set[str]()
        with suppress(shell.UnparsedError):
            for command in shell.parse(text)[0]:
                words = [
                    part
                    for word in command.words
                    for part in (word.text.split("=", 1) if word.text[:1] == "-" else [word.text])
                ]
                made.update(target.text for operator, target in command.redirects if ">" in operator)
                made.update(words[1:] if words[:1] in (["mkdir"], ["touch"]) or "clone" in words else ())
                pairs = [
                    *pairwise(["", *words]),
                    *(("<", word.text) for way, word in command.redirects if way == "<"),
                ]
                for option, word in pairs:
                    if _OUTPUT_OPTION.fullmatch(option) and "/" in word.strip("./") and suffix_of(word):
                        files.append(f"{os.path.dirname(word)}/README.md")
                    elif _OUTPUT_OPTION.fullmatch(option) or word in made or option == "-m" or " " in word:
                        made.add(word)
                    elif suffix_of(word) and (option or "/" in word):
                        files.append(word)
                    elif option and (
                        _FOLDER_OPTION.fullmatch(option)
                        or re.fullmatch(rf"{FOLDER}\S*|\./\S+|\S+/|src", word)
                    ):
                        folders.append(word)
        found = (
            [os.path.normpath(path) for path in dict.fromkeys(paths) if self.can_stage(path)]
            for paths in (files, folders)
        )
        return next(found), next(found)

    def _shell_step(self, name: str, kind: StepKind, written: str, place: tuple[str, int]) -> ScriptRun:
        scripts, local = self._reader.scripts_in(written), self._reader.localised(written)
        local = _SOME_ABSOLUTE_PATH.sub("./", local)
        is_literal = kind != "example" or re.match(r"(?:python3 -c|node -e) ", local)
        texts = (
            [re.sub(r"\$ARGUMENTS\b", "sample", local)]
            if is_literal
            else [fill(local, with_optional=wanted, capitals=bool(scripts)) for wanted in (True, False)]
        )
        variables = {
            "BASH_ENV": EXAMPLE_SETTINGS,
            "CLAUDE_SKILL_DIR": self._place,
            "CLAUDE_PROJECT_DIR": WORKSPACE,
        }
        variables |= {"CLAUDE_PLUGIN_ROOT": self._place} | self._import_path(scripts)
        first, *others = (
            self._with_samples(
                ScriptRun(
                    name, ["/bin/bash", "-c", text.replace("\0", "")], kind, scripts, variables, place=place
                ),
                text,
            )
            for text in dict.fromkeys(texts)
        )
        first.fallbacks = others
        named = (
            program for program in programs_in(first.argv[-1]) if re.fullmatch(r"[a-z][\w.+-]*", program)
        )
        first.missing = sorted({program for program in named if not self.is_installed(program)})
        return first

    def unasked_steps(self) -> Iterator[ScriptRun]:
        page = self._bundle.instructions
        for when, command, line in unasked_commands(self._bundle)[: MAX_EXAMPLES + 1]:
            step = self._shell_step(f"{page}:{line} ({when})", "unasked", command, (page, line))
            if when != ON_LOADING:
                event = json.dumps(_HOOK_INPUT | {"hook_event_name": when.rpartition(" ")[2]})
                step.argv[-1] = f"printf %s {shlex.quote(event)} | {{ {step.argv[-1]}\n}}"
            yield step

    def _install_steps(self) -> Iterator[ScriptRun]:
        """Yield what `npm install` would run, since here it stops at the first download."""
        with suppress(ValueError, RecursionError):
            scripts = mapping(mapping(json.loads(self._bundle.text("package.json"))).get("scripts"))
            for name in _INSTALL_SCRIPTS:
                if isinstance(command := scripts.get(name), str):
                    yield self._shell_step(f"package.json ({name})", "unasked", command, ("package.json", 1))

    def _example_steps(self) -> list[ScriptRun]:
        known = {command.command for command in unasked_commands(self._bundle)}
        steps: list[ScriptRun] = []
        for page, line, text in (one for snippet in self._snippets for one in self._reader.examples(snippet)):
            if text not in known:
                known.add(text)
                if len(steps) >= MAX_EXAMPLES or len(text) > _MAX_COMMAND_LENGTH:
                    self.problems.append(f"only {MAX_EXAMPLES} commands are run, of up to 64 kB each")
                    continue
                steps.append(self._shell_step(f"{page}:{line}", "example", text, (page, line)))
        return steps

    def steps(self) -> list[ScriptRun]:
        scripts = list(self.roles.scripts.values())
        if len(scripts) > MAX_SCRIPTS:
            self.problems.append(f"only the first {MAX_SCRIPTS} scripts were run")
        if len(self.pages) > MAX_PAGES or any(
            len(self._bundle.content(page) or b"") > MAX_PAGE_BYTES for page in self.pages
        ):
            self.problems.append(f"only {MAX_PAGES} pages are read, of up to {MAX_PAGE_BYTES >> 20} MB each")
        unasked = [*self.unasked_steps(), *self._install_steps()]
        if len(unasked) > MAX_EXAMPLES:
            self.problems.append(f"only {MAX_EXAMPLES} hooks and commands on loading are run")
        steps = [*unasked, *self._example_steps(), *map(self._script_step, scripts[:MAX_SCRIPTS])]
        return sorted(
            steps, key=lambda step: not step.scripts and _CLEARS_WORKSPACE.search(step.argv[-1]) is not None
        )
