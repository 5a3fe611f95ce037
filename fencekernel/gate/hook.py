"""The entry point of the hook. Agents block a call only on exit status 2, so every failure exits 2."""

import os
import sys
from typing import NamedTuple

from fencekernel.agents.hook_dialects import DIALECTS
from fencekernel.policy.options import ManifestOptions

BLOCK = 2
# An agent allows the call if its hook times out, so the hook must time out first.
TIMEOUT_SECONDS = 45
KEEP_DAYS = 90
_VALUE_OPTIONS = (
    "--manifest",
    "--state-dir",
    "--agent",
    "--binary",
    "--workspace",
    "--home",
    "--user",
    "--keep-days",
)
_FLAGS = ("--observe", "--trust")


class HookSettings(NamedTuple):
    """The options of `fencekernel hook`."""

    options: ManifestOptions
    manifest: str | None = None
    state_dir: str | None = None
    agent: str | None = None
    observe: bool = False
    keep_days: int = KEEP_DAYS


def parse_plain_options(words: list[str]) -> HookSettings | None:
    """Parse the usual command line without click. Return None if click has to parse it."""
    values: dict[str, str | None] = {}
    rest = iter(words)
    for word in rest:
        values[word] = word if word in _FLAGS else next(rest, None)
        if word not in _FLAGS + _VALUE_OPTIONS or not values[word]:
            return None
    manifest, agent = values.get("--manifest"), values.get("--agent")
    days = values.get("--keep-days") or str(KEEP_DAYS)
    if not manifest or agent not in (None, *DIALECTS) or not days.isdecimal():
        return None
    workspace, home, user, binary = map(values.get, ("--workspace", "--home", "--user", "--binary"))
    options = ManifestOptions(workspace, home, user, binary, "--trust" in values)
    return HookSettings(options, manifest, values.get("--state-dir"), agent, "--observe" in values, int(days))


def _on_timeout(*_: object) -> None:
    raise RuntimeError(f"it took more than {TIMEOUT_SECONDS} seconds")


def answer(settings: HookSettings) -> int:
    """Answer the call on standard input, and return the exit status."""
    try:
        # The `signal` module's enums cost a millisecond.
        import _signal  # type: ignore[import-not-found]

        from fencekernel.gate.hook_protocol import respond

        _signal.signal(_signal.SIGALRM, _on_timeout)
        _signal.alarm(TIMEOUT_SECONDS)
        try:
            sys.stdout.write(respond(sys.stdin.buffer, settings))
            sys.stdout.flush()
        finally:
            _signal.alarm(0)
    except BaseException as error:
        _print_failure(error)
        return BLOCK
    return 0


def _print_failure(error: BaseException) -> None:
    try:
        from fencekernel.model.errors import FencekernelError
        from fencekernel.text.display import printable
        from fencekernel.text.masking import mask

        is_ours = isinstance(error, FencekernelError)
        text = ". ".join(filter(None, (str(error) if is_ours else repr(error), getattr(error, "hint", ""))))
        message = f"fencekernel blocked this call, since it could not check it: {text}"
        print(printable(mask(message)), file=sys.stderr, flush=True)
    except BaseException:
        os._exit(BLOCK)
