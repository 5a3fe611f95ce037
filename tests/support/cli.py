"""Runs the command line as a user does, or in this process where a test needs only its output."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from fencekernel.cli import main

CHECKOUT = Path(__file__).parents[2]
SAMPLES = CHECKOUT / "samples"
COMMAND = [sys.executable, "-m", "fencekernel"]


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.split("\n") if line]


def run(*argv):
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2))
    with (
        mock.patch.object(sys, "argv", ["fencekernel", *map(str, argv)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    return Result(ending.value.code, *(stream.buffer.getvalue().decode() for stream in (out, err)))


def spawn(*argv, env=None, **options):
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT)} | (env or {})
    done = subprocess.run(
        [*COMMAND, *map(str, argv)], capture_output=True, env=environment, timeout=120, **options
    )
    return Result(done.returncode, done.stdout.decode(), done.stderr.decode())


def need(found, what):
    """Skip for want of an outside program, except in CI, which installs them all."""
    if not found:
        (pytest.fail if os.environ.get("FENCEKERNEL_TEST_EVERYTHING") else pytest.skip)(
            f"{what} is not installed"
        )
    return found
