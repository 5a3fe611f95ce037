"""Runs `fencekernel tail` in the background, with its output in files that a test can read at any time."""

import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from support.cli import CHECKOUT, COMMAND

# Only a failing test waits this long. Compiling BPF under emulation takes a minute or two.
TIMEOUT_SECONDS = 400 if "fencekernel-lab" in Path("/proc/cmdline").read_text() else 40


def wait_until(condition, describe=lambda: "", seconds=TIMEOUT_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"it never happened\n{describe()}"
        time.sleep(0.1 if TIMEOUT_SECONDS < 100 else 0.7)
    return result


class Tail:
    def __init__(self, *options, prefix=(), **streams):
        self._folder = Path(tempfile.mkdtemp(prefix="tail-"))
        with open(self._folder / "out", "wb") as out, open(self._folder / "err", "wb") as err:
            self.process = subprocess.Popen(
                [*prefix, *COMMAND, "tail", *map(str, options)],
                env=os.environ | {"PYTHONPATH": str(CHECKOUT)},
                **{"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err} | streams,
            )
        if "stderr" not in streams:
            self.wait_for(lambda: "watching " in self.err)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:
            self.process.kill()
        elif self.process.returncode is None:
            assert self.stop() == 0, self.err
        assert "Traceback" not in self.err, self.err

    @property
    def out(self):
        return (self._folder / "out").read_text()

    @property
    def err(self):
        return (self._folder / "err").read_text()

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.split("\n")[:-1]]

    def of_type(self, kind):
        return [line for line in self.lines if line.get("type") == kind]

    def wait_for(self, condition):
        def holds():
            has_ended = self.process.poll() is not None
            result = condition()
            assert result or not has_ended, f"tail ended with {self.process.returncode}\n{self.err}"
            return result

        return wait_until(holds, lambda: f"{self.out[-3000:]}\n{self.err[-3000:]}")

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(TIMEOUT_SECONDS)


def gist(findings):
    """What must be the same live and after an incident. A finding's last report counts."""
    names, values = (
        ("rule", "session", "tool_call", "resource"),
        ("severity", "confidence", "id", "prompted_by"),
    )
    last = {each["id"]: each for each in findings}
    return {tuple(map(each.get, names)): tuple(map(each.get, values)) for each in last.values()}
