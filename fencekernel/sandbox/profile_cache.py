"""Keeps compiled profiles until the next boot, since compiling is the slowest step of a launch."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fencekernel.model.paths import RUNTIME_FOLDER
from fencekernel.sandbox import host
from fencekernel.sandbox.registry import delete_oldest, make_root_folder

COMPILED = Path(RUNTIME_FOLDER, "compiled")


def start_loading(profile: str) -> Callable[[], None]:
    """Compile a profile in the background if it is new. Return a function that waits, and loads it."""
    make_root_folder(COMPILED, 0o700)
    parser = os.stat(host.require_tool("apparmor_parser"))
    path = COMPILED / hashlib.sha256(f"{parser.st_ctime_ns} {profile}".encode(errors="replace")).hexdigest()
    with suppress(FileNotFoundError):
        compiled = path.read_bytes()
        os.utime(path)
        return lambda: host.load_compiled(compiled)
    delete_oldest(COMPILED)
    partial = path.with_suffix(f".{os.getpid()}")
    wait = host.start_compiling(profile, partial)

    def finish() -> None:
        try:
            wait()
            host.load_compiled(partial.read_bytes())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    return finish
