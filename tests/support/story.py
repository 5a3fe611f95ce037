"""A made-up Claude Code run: its transcript and the audit log, written together."""

import json
import shlex
from contextlib import contextmanager

from support import cli
from support.auditlog import HOME, WORKSPACE, Log, iso

CLAUDE = "/opt/claude/bin/claude"


class Story:
    def __init__(
        self, folder, log=None, *, session="11111111-aaaa", parent=None, opens_log=True, **log_options
    ):
        self.folder, self.log, self.session, self.opens_log = (
            folder,
            log or Log(**log_options),
            session,
            opens_log,
        )
        self.records, self.calls = [], 0
        self.login = parent or self.log.process()
        self.start()

    def start(self):
        self.agent = self.login.run(CLAUDE)
        self.log.wait(1)
        self.say("user", "Do it")
        if self.opens_log:
            self.agent.write(f"{HOME}/.claude/projects/-srv-app/{self.session}.jsonl")

    def say(self, role, content, **extra):
        record = {"type": role, "sessionId": self.session, "cwd": WORKSPACE, "timestamp": iso(self.log.time)}
        self.records.append(record | {"message": {"role": role, "content": content}} | extra)

    def ask(self, tool, **arguments):
        self.log.wait(3)
        self.calls += 1
        self.say(
            "assistant", [{"type": "tool_use", "id": f"call{self.calls}", "name": tool, "input": arguments}]
        )
        return f"call{self.calls}"

    def answer(self, call, text="ok", *, is_error=False, **extra):
        self.log.wait(0.2)
        self.say(
            "user",
            [{"type": "tool_result", "tool_use_id": call, "content": text, "is_error": is_error}],
            **extra,
        )

    def shell(self, command, **options):
        script = (
            f"source /x/snapshot.sh && eval {shlex.quote(command)} < /dev/null && pwd -P >| "
            "/tmp/claude-1a-cwd"
        )
        return self.agent.run("/usr/bin/bash", "-c", script, **options)

    @contextmanager
    def bash(self, command, **arguments):
        call = self.ask("Bash", command=command, **arguments)
        yield self.shell(command)
        self.answer(call)

    @contextmanager
    def script(self, command="python3 skill.py"):
        """A call whose text gives nothing away."""
        with self.bash(command) as shell:
            yield shell.run("python3", "skill.py")

    def refuse(self, tool, **arguments):
        self.answer(
            self.ask(tool, **arguments), "The user doesn't want to proceed with this tool use.", is_error=True
        )

    def save(self):
        transcript = self.folder / f"{self.session}.jsonl"
        transcript.write_text("".join(json.dumps(record) + "\n" for record in self.records))
        return transcript, self.log.save(self.folder / "audit.log")

    def correlate(self, *options):
        return cli.run("correlate", *self.save(), *options)

    def events(self, *options):
        result = self.correlate("--format", "events", *options)
        assert result.status == 0, result.err
        return {event["id"]: event for event in result.lines}

    def report(self, *options):
        result = self.correlate("--format", "json", *options)
        assert result.status == 0, result.err
        return result.json


def launch(log, label="skill", **options):
    """Start a program under a profile, as aa-exec does."""
    process = log.process(**options).fork(logged=False)
    process.label = label
    return process.exec("python3", "skill.py")
