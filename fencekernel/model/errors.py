"""The failures that reach a user as one message and an exit status."""

from collections.abc import Callable
from typing import Any

# Takes a warning that does not stop the work.
Warn = Callable[[str], None]
# The exit statuses of `run` when the command did not start.
CANNOT_CONFINE, CANNOT_EXECUTE, NOT_FOUND = 125, 126, 127


class FencekernelError(Exception):
    """A failure that says what is wrong, in which file and line, and how to fix it."""

    exit_code = 1

    def __init__(
        self, message: str, *, source: object = None, line: int | None = None, hint: str = ""
    ) -> None:
        self.message, self.line, self.hint = message, line, hint
        self.source = None if source is None else str(source)
        self.where = "" if source is None else f"{location(str(source), line)}: "
        super().__init__(self.where + message)


class InputError(FencekernelError):
    """A file or an option cannot be used."""

    exit_code = 2


class CannotSeeError(FencekernelError):
    """The telemetry does not cover what was asked about."""

    exit_code = 3


def reason_for(error: OSError) -> str:
    return (error.strerror or str(error)).lower()


def unwritable(source: object, error: OSError, hint: str = "check its folder") -> InputError:
    return InputError(f"cannot write: {reason_for(error)}", source=source, hint=hint)


def unreadable(source: object, error: OSError) -> InputError:
    hints = {
        FileNotFoundError: "check the path",
        PermissionError: "run with sudo, or as a user who may read it",
        IsADirectoryError: "name a file in it",
    }
    return InputError(f"cannot read: {reason_for(error)}", source=source, hint=hints.get(type(error), ""))


def location(source: str, line: int | None) -> str:
    return source if line is None else f"{source}:{line}"


def check_schema(found: object, known: object, what: str, source: object, line: int | None = None) -> None:
    """Refuse a stored file whose format version is not the one that this release reads."""
    if found != known:
        message = f"this fencekernel reads {what} of schema {known}"
        raise InputError(message, source=source, line=line, hint="correct it, or upgrade fencekernel")


def error_members(error: FencekernelError) -> dict[str, object]:
    """Return an error as JSON values, for another process."""
    where = {"source": error.source, "line": error.line}
    return {"message": error.message, **where, "hint": error.hint, "exit_code": error.exit_code}


def error_from(members: dict[str, Any]) -> FencekernelError:
    where = {"source": members["source"], "line": members["line"]}
    error = FencekernelError(str(members["message"]), **where, hint=str(members["hint"]))
    error.exit_code = int(members["exit_code"])
    return error
