"""The failures that reach a user as one message and an exit status."""


class FencekernelError(Exception):
    """Says what is wrong, where, and how to mend it."""

    exit_code = 1

    def __init__(
        self, message: str, *, source: object = None, line: int | None = None, hint: str = ""
    ) -> None:
        where = "" if source is None else f"{source}: " if line is None else f"{source}:{line}: "
        super().__init__(where + message)
        self.where = where
        self.message = message
        self.hint = hint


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
