"""The entry point of the hook. Agents block a call only on exit status 2, so every failure exits 2."""

import os
import sys
from typing import NamedTuple

from fencekernel.agents.hook_dialects import DIALECTS
from fencekernel.policy.options import ManifestOptions

BLOCK = 2
# An agent lets the call go on if its hook takes too long, so we give up first.
TIMEOUT_SECONDS = 45
_VALUED = ("--manifest", "--state-dir", "--agent", "--binary", "--workspace", "--home", "--user")
_FLAGS = ("--observe", "--trust")


class HookSettings(NamedTuple):
    """The options of `fencekernel hook`."""

    options: ManifestOptions
    manifest: str | None = None
    state_dir: str | None = None
    agent: str | None = None
    observe: bool = False


def parse_plain_options(words: list[str]) -> HookSettings | None:
    """Parse the usual command line without click. Return None for anything that click should look at."""
    values: dict[str, str | None] = {}
    rest = iter(words)
    for word in rest:
        values[word] = word if word in _FLAGS else next(rest, None)
        if word not in _FLAGS + _VALUED or not values[word]:
            return None
    get = values.get
    options = ManifestOptions(
        get("--workspace"), get("--home"), get("--user"), get("--binary"), "--trust" in values
    )
    settings = HookSettings(
        options, get("--manifest"), get("--state-dir"), get("--agent"), "--observe" in values
    )
    return settings if settings.manifest and settings.agent in (None, *DIALECTS) else None


def _give_up(*_: object) -> None:
    raise RuntimeError(f"it took more than {TIMEOUT_SECONDS} seconds")


def answer(settings: HookSettings) -> int:
    """Answer the call on standard input, and return the exit status."""
    try:
        # The `signal` module's enums cost a millisecond.
        import _signal  # type: ignore[import-not-found]

        from fencekernel.gate.hook_protocol import respond

        _signal.signal(_signal.SIGALRM, _give_up)
        _signal.alarm(TIMEOUT_SECONDS)
        try:
            sys.stdout.write(respond(sys.stdin.buffer, settings))
            sys.stdout.flush()
        finally:
            _signal.alarm(0)
    except BaseException as error:
        _explain(error)
        return BLOCK
    return 0


def _explain(error: BaseException) -> None:
    try:
        from fencekernel.model.errors import FencekernelError
        from fencekernel.text.display import printable
        from fencekernel.text.masking import mask

        is_ours = isinstance(error, FencekernelError)
        text = ". ".join(filter(None, (str(error) if is_ours else repr(error), getattr(error, "hint", ""))))
        print(
            printable(mask(f"fencekernel blocked this call, since it could not check it: {text}")),
            file=sys.stderr,
            flush=True,
        )
    except BaseException:
        os._exit(BLOCK)
