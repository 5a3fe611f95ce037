"""Defines the request that a client sends to the launcher, and validates it. It has no profile text."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from fencekernel.model.errors import InputError
from fencekernel.model.json_values import JsonObject
from fencekernel.policy.options import ManifestOptions
from fencekernel.run.settings import CommandSettings, ReportStyle, RunSettings

PROTOCOL_VERSION = 1
# Twice the arguments and variables that Linux usually lets a program have.
MAX_REQUEST_BYTES = 4 << 20
_MAX_PATH_BYTES, _MAX_WORD_BYTES = 4096, 1 << 17
_MAX_PATHS, _MAX_WORDS = 256, 200_000
_Check = Callable[[Any], bool]


class LaunchRequest(NamedTuple):
    """What to run. The client's standard streams come with it, and then the file of --report."""

    settings: RunSettings
    style: ReportStyle
    folder: str
    environ: dict[str, str]
    # What --env and --env-file chose.
    variables: dict[str, str]
    # The numbers of the streams that are to be a terminal of the run's own.
    on_terminal: list[int]

    def to_message(self) -> JsonObject:
        command, options = self.settings.command, self.settings.command.options
        members = self.settings._asdict() | command._asdict() | self.style._asdict() | self._asdict()
        members |= {"workspace": options.workspace, "binary": options.binary, "trust": options.trust}
        return {"version": PROTOCOL_VERSION} | {key: members[key] for key in _FIELDS}


def _text(limit: int) -> _Check:
    def is_valid(value: Any) -> bool:
        try:
            return type(value) is str and "\0" not in value and len(os.fsencode(value)) <= limit
        except UnicodeError:
            return False

    return is_valid


def _optional(check: _Check) -> _Check:
    return lambda value: value is None or check(value)


def _list_of(check: _Check, longest: int, shortest: int = 0) -> _Check:
    return lambda value: type(value) is list and shortest <= len(value) <= longest and all(map(check, value))


def _number(lowest: int, highest: int) -> _Check:
    return lambda value: type(value) is int and lowest <= value <= highest


def _is_flag(value: Any) -> bool:
    return type(value) is bool


def _is_path(value: Any) -> bool:
    return bool(value) and _text(_MAX_PATH_BYTES)(value)


def _are_variables(value: Any) -> bool:
    is_word = _text(_MAX_WORD_BYTES)
    if type(value) is not dict or len(value) > _MAX_WORDS:
        return False
    return all(name and "=" not in name and is_word(name) and is_word(text) for name, text in value.items())


_FIELDS: dict[str, _Check] = {
    "argv": _list_of(_text(_MAX_WORD_BYTES), _MAX_WORDS, 1),
    "folder": lambda value: _is_path(value) and value[0] == "/",
    **dict.fromkeys(("environ", "variables"), _are_variables),
    **dict.fromkeys(("manifest", "workspace", "binary", "report", "record", "key"), _optional(_is_path)),
    **dict.fromkeys(("env_file", "session", "rules", "suppress"), _list_of(_is_path, _MAX_PATHS)),
    "publish": _list_of(_text(64), _MAX_PATHS),
    "memory": _optional(_number(1 << 16, 1 << 60)),
    "processes": _optional(_number(1, 1 << 22)),
    **dict.fromkeys(("trust", "real_keys", "full", *ReportStyle._fields), _is_flag),
    "on_terminal": _list_of(_number(0, 2), 3),
}


def parse_request(message: JsonObject, descriptors: int) -> LaunchRequest:
    """Return the request, or raise InputError. `descriptors` is the number of those that came with it."""
    if type(message.get("version")) is not int or message["version"] != PROTOCOL_VERSION:
        hint = "use the fencekernel that the package installed, in /usr/bin"
        raise InputError("the launcher is of another version than this command", hint=hint)
    if message.keys() != {"version", *_FIELDS}:
        raise InputError("the request does not have exactly the launcher's fields")
    for key, is_valid in _FIELDS.items():
        if not is_valid(message[key]):
            raise InputError(f"the request's {key} is of the wrong kind, or too large")
    # Without its descriptor, root would open the report's path.
    if descriptors != 3 + bool(message["report"]):
        raise InputError("the request does not come with the standard streams and the report's file")

    def take(key: str) -> Any:
        return tuple(message[key]) if isinstance(message[key], list) else message[key]

    options = ManifestOptions(take("workspace"), None, None, take("binary"), take("trust"))
    command = CommandSettings(take("argv"), options, (), take("env_file"), take("real_keys"))
    settings = RunSettings._make(command if key == "command" else take(key) for key in RunSettings._fields)
    style = ReportStyle._make(map(take, ReportStyle._fields))
    return LaunchRequest(settings, style, *(message[key] for key in LaunchRequest._fields[2:]))
