"""The command line."""

import sys


def main() -> None:
    # The hook runs on every tool call, and importing click alone would use up its time.
    if sys.argv[1:2] == ["hook"]:
        from fencekernel.gate.hook import answer, plain_options

        if (options := plain_options(sys.argv[2:])) is not None:
            sys.exit(answer(options))
    from fencekernel.cli.group import run_command

    run_command()
