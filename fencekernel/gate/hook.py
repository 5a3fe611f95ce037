"""Answers one hook call from Claude Code, Codex or Gemini CLI. Only 2 blocks, so every failure is 2."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

BLOCK = 2
AGENTS = ("claude-code", "codex", "gemini")
# An agent lets the call go on if its hook takes too long, so we give up first.
TIMEOUT_SECONDS = 45
_VALUED = ("--manifest", "--state-dir", "--agent", "--binary", "--workspace", "--home", "--user")
_FLAGS = ("--observe", "--trust")


def plain_options(words: list[str]) -> "dict[str, Any] | None":
    """Return None for anything that click should look at."""
    options: dict[str, Any] = {each[2:].replace("-", "_"): None for each in (*_VALUED, *_FLAGS)}
    rest = iter(words)
    for word in rest:
        value = word in _FLAGS or (word in _VALUED and next(rest, None))
        if not value:
            return None
        options[word[2:].replace("-", "_")] = value
    return options if options["manifest"] and options["agent"] in (None, *AGENTS) else None


def _give_up(*_: object) -> None:
    raise RuntimeError(f"it took more than {TIMEOUT_SECONDS} seconds")


def answer(options: "dict[str, Any]") -> int:
    try:
        # The `signal` module's enums cost a millisecond.
        import _signal  # type: ignore[import-not-found]

        from fencekernel.gate.hook_protocol import respond

        _signal.signal(_signal.SIGALRM, _give_up)
        _signal.alarm(TIMEOUT_SECONDS)
        try:
            sys.stdout.write(respond(sys.stdin.buffer, options))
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
        from fencekernel.text.masking import mask, printable

        is_ours = isinstance(error, FencekernelError)
        text = ". ".join(filter(None, (str(error) if is_ours else repr(error), getattr(error, "hint", ""))))
        print(
            printable(mask(f"fencekernel blocked this call, since it could not check it: {text}")),
            file=sys.stderr,
            flush=True,
        )
    except BaseException:
        os._exit(BLOCK)
