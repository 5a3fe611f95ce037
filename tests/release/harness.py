"""Runs the command line and describes the public interface, for both the tests and make_examples.py."""

import contextlib
import hashlib
import inspect
import io
import json
import os
import runpy
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import click

import fencekernel
from fencekernel.cli.group import fencekernel as root_command

HERE = Path(__file__).parent
RELEASES = sorted(path for path in HERE.iterdir() if (path / "interface.json").exists())
CHECKOUT = Path(fencekernel.__file__).parents[1]
COMMAND = [sys.executable, "-m", "fencekernel"]
TIMEOUT_SECONDS = 120
# Where a release's folder was while its examples were made.
ORIGINAL_FOLDER = "/srv/example"
SETTINGS = {
    "claude-code": ".claude/settings.json",
    "codex": ".codex/hooks.json",
    "gemini": ".gemini/settings.json",
}
ALIASES = ("policy", "telemetry")
# In an expected value, these stand for any value of the type.
PLACEHOLDERS = {"<text>": str, "<number>": int}
# These keys hold sentences, so their values may change.
PROSE_KEYS = {
    "action", "class_name", "category_name", "desc", "description", "details", "draft", "evidence", "hint",
    "mend", "message", "permissionDecisionReason", "problem", "reason", "reasons", "text", "title",
}  # fmt: skip
# Outside a finding, `action` is one of these words.
ACTIONS = ("read", "write", "exec", "connect")


def environment(**more):
    return {"PATH": "/usr/bin:/bin", "HOME": "/home/agent", "PYTHONPATH": os.fspath(CHECKOUT)} | more


def run(*arguments, cwd, input="", env=None, command=COMMAND):
    return subprocess.run(
        [*command, *map(os.fspath, arguments)],
        cwd=cwd,
        input=input,
        env=environment(**env or {}),
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )


def run_in_process(*arguments, cwd):
    """Do as `python -m fencekernel` does, but faster. Not for the hook, `tail` or the proxy."""
    streams = [io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2)]
    status = 0
    with (
        contextlib.chdir(cwd),
        mock.patch.dict(os.environ, environment(), clear=True),
        mock.patch.object(sys, "argv", ["fencekernel", *map(os.fspath, arguments)]),
        contextlib.redirect_stdout(streams[0]),
        contextlib.redirect_stderr(streams[1]),
    ):
        try:
            runpy.run_module("fencekernel", run_name="__main__")
        except SystemExit as ending:
            status = ending.code or 0
    return subprocess.CompletedProcess(
        arguments, status, *(text.buffer.getvalue().decode() for text in streams)
    )


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def _handles_sigterm(pid):
    caught = Path(f"/proc/{pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return int(caught, 16) >> (signal.SIGTERM - 1) & 1


def tail_file(*arguments, cwd):
    """Start `tail` on a file and stop it. Return the JSON lines that it printed for the backlog."""
    argv = [*COMMAND, "tail", *map(os.fspath, arguments), "--format", "json"]
    with subprocess.Popen(argv, cwd=cwd, env=environment(), stdout=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: process.poll() is not None or _handles_sigterm(process.pid))
            process.terminate()
            output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    return json_lines(output)


def hook_call(event, tool="Read", path="/srv/widget/README.md", *, session="hook-open", call="call-1"):
    about = {"hook_event_name": event, "session_id": session, "cwd": "/srv/widget", "tool_use_id": call}
    return json.dumps(about | {"tool_name": tool, "tool_input": {"file_path": path}})


def run_listed(entry, release, state, runner=run_in_process):
    """Run an entry of commands.yaml. Return its exit status and the JSON values that it printed."""
    given = (release / entry["input"]).read_text() if "input" in entry else ""
    if "call" in entry:
        given = hook_call(*entry["call"])
    arguments = [state if word == "STATE" else word for word in shlex.split(entry["run"])]
    done = run(*arguments, cwd=release, input=given) if given else runner(*arguments, cwd=release)
    assert "Traceback" not in done.stderr, done.stderr
    if entry.get("keep") == "status":
        return {"status": done.returncode, "output": []}
    text = done.stdout.replace(os.fspath(release), ORIGINAL_FOLDER)
    output = [json.loads(text)] if text[:2] == "{\n" else json_lines(text)
    if "unordered" in entry:
        output[0][entry["unordered"]].sort(key=lambda item: item["name"])
    return {"status": done.returncode, "output": output}


def without_prose(value, key=None):
    if isinstance(value, dict):
        return {name: without_prose(member, name) for name, member in value.items()}
    if isinstance(value, list):
        return [without_prose(item, key) for item in (value[:1] if key in PROSE_KEYS else value)]
    is_action = key == "action" and value in ACTIONS
    return "<text>" if key in PROSE_KEYS and isinstance(value, str) and not is_action else value


def differences(expected, actual, where="$"):
    """List what `actual` lacks or has changed. It may have more keys, and more items in a list."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        found = [f"{where}.{key} is missing" for key in expected if key not in actual]
        for key in expected.keys() & actual.keys():
            found += differences(expected[key], actual[key], f"{where}.{key}")
        return found
    if isinstance(expected, list) and isinstance(actual, list):
        found, start = [], 0
        for index, item in enumerate(expected):
            tries = []
            for position in range(start, len(actual)):
                tries.append(differences(item, actual[position], f"{where}[{index}]"))
                if not tries[-1]:
                    start = position + 1
                    break
            else:
                found += min(tries, key=len, default=[f"{where}[{index}] is missing: {item!r:.200}"])
        return found
    if isinstance(expected, str) and type(actual) is PLACEHOLDERS.get(expected):
        return []
    is_same = expected == actual and isinstance(expected, bool) == isinstance(actual, bool)
    return [] if is_same else [f"{where} was {expected!r:.200}, and is {actual!r:.200}"]


def _describe_parameter(parameter):
    described = {"values": 0 if getattr(parameter, "is_flag", False) else parameter.nargs}
    described |= {key: True for key in ("required", "multiple") if getattr(parameter, key)}
    # The default of --arch is the machine's own.
    is_plain = isinstance(parameter.default, str | int | float) and "--arch" not in parameter.opts
    if is_plain and parameter.default is not False:
        described["default"] = parameter.default
    if isinstance(parameter.type, click.Choice):
        described["choices"] = sorted(parameter.type.choices)
    if isinstance(parameter.type, click.IntRange | click.FloatRange):
        described["range"] = [parameter.type.min, parameter.type.max]
    return described


def describe_commands(command=root_command, name="fencekernel", parent=None):
    """Return each command's arguments in order, and its flags by spelling. -1 values means any number."""
    context = click.Context(command, parent, **command.context_settings)
    arguments, flags = [], {}
    for parameter in command.get_params(context):
        if isinstance(parameter, click.Argument):
            arguments.append(_describe_parameter(parameter))
        else:
            flags |= dict.fromkeys(sorted(parameter.opts), _describe_parameter(parameter))
    described = {name: {"arguments": arguments, "flags": flags}}
    if isinstance(command, click.Group):
        for word in dict.fromkeys([*command.list_commands(context), *(() if parent else ALIASES)]):
            if child := command.get_command(context, word):
                described |= describe_commands(child, f"{name} {word}", context)
    return described


def describe_signature(name):
    """`name` is a public class or a method of one, as in "Guard.check"."""
    function = fencekernel
    for word in name.split("."):
        function = getattr(function, word)
    return [
        {"name": parameter.name, "kind": parameter.kind.name}
        | ({} if parameter.default is parameter.empty else {"default": parameter.default})
        for parameter in inspect.signature(function).parameters.values()
    ]


def hashed_name(parts):
    """Return the file name that 0.1.0 gives to pins and to a cached policy, from the paths they belong to."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
