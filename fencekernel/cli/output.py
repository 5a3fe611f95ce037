"""What commands say on standard error: errors, warnings, gaps and progress."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fencekernel.model.errors import FencekernelError
from fencekernel.text.masking import mask, printable

if TYPE_CHECKING:
    from collections.abc import Callable

    from fencekernel.model.gap import Gap
    from fencekernel.telemetry.audit.files import LogFile


def say(text: str) -> None:
    print(printable(mask(text)), file=sys.stderr)


def warn(text: str) -> None:
    say(f"warning: {text}")


def fail(error: FencekernelError) -> int:
    # Apart, or `/etc/passwd: is…` would look like a password.
    print(printable(f"error: {mask(error.where)}{mask(error.message)}"), file=sys.stderr)
    for line in error.hint.splitlines():
        say(f"  {line}")
    return error.exit_code


def show_gaps(gaps: Iterable["Gap"]) -> None:
    from fencekernel.report.wording import describe_gap

    for gap in gaps:
        say(f"gap: {describe_gap(gap)}")


@contextmanager
def progress(files: Sequence["LogFile"]) -> Iterator["Callable[[int], None]"]:
    """Yield a function to call with each count of bytes read. It draws only on a terminal, after a while."""
    done, drawn, next_draw = 0, False, time.monotonic() + 0.5
    total = None if any(log.size is None for log in files) else sum(log.size or 0 for log in files)
    on_terminal = sys.stderr.isatty()

    def advance(count: int) -> None:
        nonlocal done, drawn, next_draw
        done += count
        if on_terminal and time.monotonic() >= next_draw:
            share = f" of {total >> 20} MB ({min(done * 100 // total, 100)}%)" if total else " MB"
            print(f"reading: {done >> 20}{share}\x1b[K", end="\r", file=sys.stderr, flush=True)
            drawn, next_draw = True, time.monotonic() + 0.2

    try:
        yield advance
    finally:
        if drawn:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
