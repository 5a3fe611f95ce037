"""The arguments and options of `run`. The launcher's client uses them too, so this imports little."""

from typing import NamedTuple

from fencekernel.policy.options import ManifestOptions


class CommandSettings(NamedTuple):
    """The command to confine, and the options that `run` and `learn` share."""

    argv: tuple[str, ...]
    options: ManifestOptions
    env: tuple[str, ...] = ()
    env_file: tuple[str, ...] = ()
    real_keys: bool = False


class RunSettings(NamedTuple):
    """The arguments and options of `fencekernel run`, except those that only choose what is printed."""

    # None chooses one.
    manifest: str | None
    command: CommandSettings
    report: str | None = None
    record: str | None = None
    key: str | None = None
    session: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    suppress: tuple[str, ...] = ()
    publish: tuple[str, ...] = ()
    memory: int | None = None
    processes: int | None = None
    full: bool = False


class ReportStyle(NamedTuple):
    """How a run's report is printed."""

    timeline: bool = False
    everything: bool = False
    quiet: bool = False
