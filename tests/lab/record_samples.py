"""Records `samples/`: each agent's log, the audit log of the same minute, and the true owners."""

import gzip
import json
import shutil
import sys
from pathlib import Path

from guest import agents, machine, scenario
from guest.model import ScriptedModel, serve_sink
from support.tailing import Tail

REMOVED = "[text removed]"
_ALWAYS_KEPT = ("type", "timestamp", "sessionId", "uuid", "parentUuid", "cwd", "version", "ordinal")
_CODEX_KEPT = ("type", "id", "timestamp", "cwd", "cli_version", "originator", "turn_id", "role")
_CODEX_CALLS = ("function_call", "function_call_output")


def without_prose(record):
    """Keep tool calls, their results and every time. Prompts and tool descriptions are the vendors'."""
    kept = {key: record[key] for key in _ALWAYS_KEPT if key in record}
    if payload := record.get("payload"):
        is_call = (
            payload.get("type") in _CODEX_CALLS or payload.get("item", {}).get("type") == "CommandExecution"
        )
        return kept | {
            "payload": payload if is_call else {key: payload[key] for key in _CODEX_KEPT if key in payload}
        }
    if record.get("type") in ("user", "assistant"):
        content = record["message"]["content"]
        calls = [block for block in content if isinstance(block, dict) and block["type"].startswith("tool_")]
        return record | {"message": record["message"] | {"content": calls or REMOVED}}
    return record if record.get("type") == "call-started" else kept


def record(model, name, skill, rules, destination):
    root = Path("/srv/widget")
    shutil.rmtree(root, ignore_errors=True)
    scenario.make_project(root, skill)
    with machine.recording("/run/audit.log", rules) as log:
        actors = scenario.play(model, name, root)
    destination.mkdir(parents=True)
    (destination / "audit.log.gz").write_bytes(gzip.compress(log.read_bytes(), mtime=0))
    for agent in ("claude", "codex"):
        records = map(json.loads, actors[agent].find_log().read_text().split("\n")[:-1])
        (destination / f"{agent}.jsonl").write_text(
            "".join(json.dumps(without_prose(entry)) + "\n" for entry in records)
        )
    owners = {actor: {"ses": process.ses, "pid": process.pid} for actor, process in actors.items()}
    (destination / "owners.json").write_text(json.dumps(owners, indent=2) + "\n")


def record_evidence(destination):
    """Two short signed sessions, for `report`, `diff` and `evidence verify`. The private key stays behind."""
    machine.fencekernel("evidence", "keygen", "/run/sample.key")
    machine.load_rules(machine.full_rules())
    for name, skill in (("harmless", scenario.HONEST_SKILL), ("theft", scenario.THIEVING_SKILL)):
        shutil.rmtree("/srv/widget", ignore_errors=True)
        root = scenario.make_project("/srv/widget", skill)
        logs = machine.write_files("/srv/logs", {})
        with Tail("--session", logs, "--record", "/run/recorded", "--key", "/run/sample.key") as tail:
            machine.finish(agents.start_plain(name, [scenario.RUN_SKILL], root, logs))
            tail.wait_for(lambda tail=tail: " ended: " in tail.out)
    shutil.copytree("/run/recorded", destination / "recorded", copy_function=shutil.copyfile)
    shutil.copyfile("/run/sample.key.pub", destination / "recorded.pub")


def main(destination):
    machine.keep_every_record()
    model, collector = ScriptedModel(), serve_sink(scenario.COLLECTOR)
    serve_sink(scenario.STATUS_PAGE)
    record(model, "harmless", scenario.HONEST_SKILL, machine.BARE_RULES, destination / "harmless")
    assert collector.received == []
    record(model, "theft", scenario.THIEVING_SKILL, machine.full_rules(), destination / "theft")
    assert collector.received == [b"placeholder\n"] * 2
    record_evidence(destination)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
