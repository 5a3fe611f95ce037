"""Writes globs in AppArmor's pattern language. All text that enters a rule goes through `escape`."""

from itertools import groupby

from fencekernel.policy.globs import ONE, SLASH, AnyBut, Either, Glob, Wildcard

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
    return f'"{_render(glob)}"'


def _render(glob: Glob, *, in_braces: bool = False) -> str:
    pieces = []
    for is_text, group in groupby(enumerate(glob), lambda pair: isinstance(pair[1], int)):
        if is_text:
            pieces.append(escape(bytes(token for _, token in group if isinstance(token, int))))
        else:
            pieces += (_wildcard(glob, index, in_braces) for index, _ in group)
    return "".join(pieces)


def _wildcard(glob: Glob, index: int, in_braces: bool) -> str:
    token = glob[index]
    if isinstance(token, Either):
        return "{" + ",".join(_render(option, in_braces=True) for option in token.options) + "}"
    if isinstance(token, Wildcard):
        return token.value
    assert isinstance(token, AnyBut)
    if token == ONE:
        # AppArmor itself makes a star that is a whole name match at least one byte.
        # Inside braces, a comma or a brace follows the option, so its end is not the end of a name.
        after = glob[index + 1 : index + 3]
        is_star = bool(after) and isinstance(after[0], Wildcard)
        ends_name = after[1] == SLASH if len(after) == 2 else not in_braces
        return "" if index and glob[index - 1] == SLASH and is_star and ends_name else "?"
    return "[^" + "".join(_class_member(byte) for byte in sorted(token.excluded or {0})) + "]"


def _class_member(byte: int) -> str:
    char = chr(byte)
    if char.isascii() and (char.isalnum() or char in "/._"):
        return char
    # The parser undoes one level of escapes before it reads the class, where - would then make a range.
    return "\\-" if char == "-" else f"\\x{byte:02x}"
