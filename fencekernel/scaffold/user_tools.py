"""Runs the user's own tools, as the user, and never one from the workspace."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

from fencekernel.model.paths import is_within
from fencekernel.policy.path_patterns import is_program
from fencekernel.policy.runtimes import with_included
from fencekernel.sandbox.environment import search_path
from fencekernel.system.users import find_user, local_home, sudo_caller

TIMEOUT_SECONDS = 60


class UserTools:
    """Finds and runs tools. Under sudo, they run as its caller."""

    def __init__(self, workspace: str) -> None:
        self.home, self._workspace = local_home(None, None), workspace
        self.user = find_user(caller) if (caller := sudo_caller()) else None
        inherited = [] if self.user else os.environ.get("PATH", "").split(":")
        folders = [*inherited, *search_path(self.home, workspace, os.environ, with_included(["developer"]))]
        self._path = [
            folder
            for folder in dict.fromkeys(folders)
            if os.path.isabs(folder) and not is_within(os.path.realpath(folder), workspace)
        ]

    def find(self, *names: str) -> str | None:
        programs = filter(is_program, (f"{folder}/{name}" for name in names for folder in self._path))
        return next(
            (path for path in programs if not is_within(os.path.realpath(path), self._workspace)), None
        )

    def run(self, argv: Sequence[str], folder: str, variables: Mapping[str, str] | None = None) -> str:
        """Return what a tool prints, or nothing if it cannot start or takes too long."""
        ours = {"HOME": self.home, "PATH": ":".join(self._path), "COLUMNS": "1000", "NO_COLOR": "1"}
        with suppress(OSError), subprocess.Popen(
            argv,
            cwd=folder,
            env={**os.environ, **ours, **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            user=self.user.pw_uid if self.user else None,
            group=self.user.pw_gid if self.user else None,
            extra_groups=[] if self.user else None,
            errors="replace",
        ) as process:  # fmt: skip
            try:
                return str(process.communicate(timeout=TIMEOUT_SECONDS)[0])
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
        return ""
