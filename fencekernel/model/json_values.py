"""Careful access to JSON that someone else wrote, and whose shape is not known."""

from typing import Any, get_args

JsonObject = dict[str, Any]


def text(value: object) -> str | None:
    """Return a non-empty string, or None. Escape lone surrogates, which JSON allows and UTF-8 does not."""
    if not isinstance(value, str) or not value:
        return None
    return value if value.isascii() else value.encode("utf-8", "backslashreplace").decode()


def texts(*values: object) -> list[str]:
    flat = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return list(dict.fromkeys(filter(None, map(text, flat))))


def mapping(value: object) -> JsonObject:
    return value if isinstance(value, dict) else {}


def mappings(value: object) -> list[JsonObject]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def integer(value: object) -> int | None:
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 24:
        return int(value)
    return int(value) if isinstance(value, int | float) and 0 <= value < 1e24 else None


def typed(members: dict[str, Any], key: str, kind: type, default: Any = None) -> Any:
    """Return a member of a JSON object. One of another type is a ValueError."""
    value = members.get(key)
    if value is None:
        return default
    items = value if isinstance(value, list) else ()
    if type(value) is not kind or not all(type(item) in (str, dict) for item in items):
        raise ValueError(key)
    return value


def strings(members: JsonObject, key: str) -> list[str]:
    return list(map(str, typed(members, key, list, [])))


def objects(members: JsonObject, key: str) -> list[JsonObject]:
    return mappings(typed(members, key, list, []))


def choice(members: JsonObject, key: str, choices: Any, *, optional: bool = False) -> Any:
    """Return a member that is one of the Literal type `choices`. Any other value is a ValueError."""
    value = members.get(key)
    if value not in get_args(choices) and not (optional and value is None):
        raise ValueError(key)
    return value


def present(members: JsonObject) -> JsonObject:
    """Return the members that have a value. In our JSON, a key that does not apply is absent."""
    return {key: value for key, value in members.items() if value not in (None, [], "")}
