"""Runs `fencekernel dashboard` on a free port."""

import os
import subprocess
from contextlib import contextmanager
from typing import NamedTuple

from support.cli import CHECKOUT, COMMAND


class Dashboard(NamedTuple):
    address: str
    pid: int

    @property
    def origin(self):
        return self.address.partition("/?")[0]

    @property
    def token(self):
        return self.address.partition("token=")[2]


@contextmanager
def dashboard(*arguments):
    argv = [*COMMAND, "dashboard", "--port", "0", "--no-browser", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT)}
    process = subprocess.Popen(
        argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment, text=True
    )
    try:
        address = process.stdout.readline().strip()
        assert address, process.stderr.read()
        yield Dashboard(address, process.pid)
    finally:
        process.terminate()
        errors = process.communicate()[1]
    assert "Traceback" not in errors, errors
