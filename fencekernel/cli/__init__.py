"""The command line."""

import gc
import os
import sys


def main() -> None:
    # The hook runs on every tool call, and importing click alone would use up its time.
    if sys.argv[1:2] == ["hook"]:
        from fencekernel.gate.hook import answer, parse_plain_options

        if (settings := parse_plain_options(sys.argv[2:])) is not None:
            # Output is flushed by then, and garbage collection, now or at exit, would only cost time.
            gc.disable()
            os._exit(answer(settings))
    # For a launch without sudo, click would cost more than all that this process does.
    if sys.argv[1:2] == ["run"] and os.geteuid() != 0:
        from fencekernel.cli.plain_run import run_if_plain

        gc.disable()
        run_if_plain(sys.argv[2:])
        gc.enable()
    from fencekernel.cli.group import run_command

    run_command()
