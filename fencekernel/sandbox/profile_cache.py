"""Keeps compiled profiles until the next boot, since compiling is the slowest step of a launch."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fencekernel.model.paths import RUNTIME_FOLDER
from fencekernel.policy import apparmor
from fencekernel.sandbox import host
from fencekernel.sandbox.registry import delete_oldest, make_root_folder
from fencekernel.system import data

COMPILED = Path(RUNTIME_FOLDER, "compiled")
# When the code that renders a profile last changed. It is read at import, since that is the code that runs.
_RENDERER_CHANGED = max(
    path.stat().st_ctime_ns
    for path in (*Path(apparmor.__file__).parent.glob("*.py"), data.folder("profiles") / "profile.j2")
)


def start_loading(source: str, render: Callable[[], str]) -> Callable[[], None]:
    """Compile a profile in the background if it is new. Return a function that waits, and loads it.

    `render` returns the profile, and `source` is a text that has everything that it is rendered from.
    """
    make_root_folder(COMPILED, 0o700)
    parser = os.stat(host.require_tool("apparmor_parser"))
    path = (
        COMPILED / hashlib.sha256(ascii((parser.st_ctime_ns, _RENDERER_CHANGED, source)).encode()).hexdigest()
    )
    with suppress(FileNotFoundError):
        compiled = path.read_bytes()
        os.utime(path)
        return lambda: host.load_compiled(compiled)
    delete_oldest(COMPILED)
    partial = path.with_suffix(f".{os.getpid()}")
    wait = host.start_compiling(render(), partial)

    def finish() -> None:
        try:
            wait()
            host.load_compiled(partial.read_bytes())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    return finish
