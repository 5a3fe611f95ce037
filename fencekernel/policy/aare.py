"""Writes globs in AppArmor's pattern language. All text that enters a rule goes through `escape`."""

from itertools import groupby

from fencekernel.policy.globs import ONE, SLASH, AnyBut, Either, Glob, Token, Wildcard

_SPECIAL = '\\*?[]{}^,"'


def escape(data: bytes) -> str:
    """Return text that matches exactly `data`, between double quotes."""
    pieces = []
    for char in data.decode("utf-8", "surrogateescape"):
        if char in _SPECIAL and char not in '\\"':
            pieces.append(f"\\{char}")
        elif char.isprintable() and char not in _SPECIAL:
            pieces.append(char)
        else:
            pieces += (f"\\x{byte:02x}" for byte in char.encode("utf-8", "surrogateescape"))
    return "".join(pieces)


def quoted(glob: Glob) -> str:
    return f'"{_render(glob, None, None)}"'


def _render(glob: Glob, before: Token | None, after: Token | None) -> str:
    pieces = []
    index = 0
    for is_text, group in groupby(glob, lambda token: isinstance(token, int)):
        tokens = list(group)
        if is_text:
            pieces.append(escape(bytes(token for token in tokens if isinstance(token, int))))
        else:
            pieces += (_wildcard(glob, place, before, after) for place in range(index, index + len(tokens)))
        index += len(tokens)
    return "".join(pieces)


def _wildcard(glob: Glob, index: int, before: Token | None, after: Token | None) -> str:
    def at(place: int) -> Token | None:
        return before if place < 0 else glob[place] if place < len(glob) else after

    token = glob[index]
    if isinstance(token, Either):
        # Any token but a slash or the end stands for the brace or comma beside an option.
        return "{" + ",".join(_render(option, ONE, ONE) for option in token.options) + "}"
    if isinstance(token, Wildcard):
        return token.value
    assert isinstance(token, AnyBut)
    if token == ONE:
        # AppArmor itself makes a star that is a whole name match at least one byte.
        implied = (
            at(index - 1) == SLASH and isinstance(at(index + 1), Wildcard) and at(index + 2) in (SLASH, None)
        )
        return "" if implied else "?"
    return "[^" + "".join(_class_member(byte) for byte in sorted(token.excluded or {0})) + "]"


def _class_member(byte: int) -> str:
    char = chr(byte)
    if char.isascii() and (char.isalnum() or char in "/._"):
        return char
    # The parser undoes one level of escapes before it reads the class, where - would then make a range.
    return "\\-" if char == "-" else f"\\x{byte:02x}"
