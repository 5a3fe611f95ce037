"""Masks the secrets in what an MCP server sends, and leaves the values that must come back unchanged."""

import re
from collections.abc import Mapping
from typing import Any

from fencekernel.text.masking import MASK, mask_issued_tokens, mask_tokens

MAX_DEPTH = 200
_SECRET_VARIABLE = re.compile(r"(?i)(?:^|_)(?:token|secret|password|passwd|key|apikey|credentials?)$")
_MIN_SECRET_LENGTH = 8
# The protocol's own handles. A client must return them as they are, and shows none to the model.
_HANDLES = ("requestState", "nextCursor", "taskId", "progressToken")
# What a server lists is named again in later requests.
_LISTINGS = ("tools", "resources", "resourceTemplates", "prompts")
# A name under which APIs give a position or an id. Its value often looks random, or is a JWT.
_POSITION = (
    r"(?:page|paging|pagination|next|prev|previous|continuation|continue|sync|resume|resumption|skip|delta|link"
    r"|scroll|start|starting|exclusive|cursor|marker|after|before|forward|backward|progress|idempotency|last|new"
    r"|evaluated|change|partition|sort|row|object|end)"
)
# The whole name, and not one in capitals, such as a variable's.
_CURSOR_NAME = (
    rf"(?<![\w-])(?=[\w-]{{0,60}}[a-z])(?i:(?:{_POSITION}[_-]?){{1,4}}(?:token|key)"
    rf"|(?:{_POSITION}[_-]?){{0,3}}(?:cursor|marker|request_?state|next|page|after|before|continuation))"
)
_IS_CURSOR = re.compile(_CURSOR_NAME)
# The value is one that is not itself a name or a scheme before a secret.
_CURSOR = re.compile(
    rf"""({_CURSOR_NAME}[\\"'`*]{{0,4}}[ \t]{{0,8}}[=:][ \t\\"'`*]{{0,12}}[\w+/.~%-]{{16,}}+=*+(?!\w))"""
)


class SecretMasker:
    """Masks by a secret's shape or name, and the values of the server's own secret variables."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._known = [
            value
            for name, value in variables.items()
            if _SECRET_VARIABLE.search(name) and (name[-3:].upper() != "KEY" or re.search(r"\d", value))
            if len(value) >= _MIN_SECRET_LENGTH and value[0] != "/"
        ]

    def in_message(self, message: dict[str, Any]) -> dict[str, Any]:
        masked = {key: self._in(message[key]) for key in ("params", "result", "error") if key in message}
        if isinstance(result := message.get("result"), dict) and "content" not in result:
            masked["result"] |= {key: result[key] for key in _LISTINGS if key in result}
        return message | masked

    def _in(self, value: Any, name: str = "", depth: int = 0, *, is_data: bool = False) -> Any:
        """`is_data` is true inside a tool's own output, where no key is the protocol's."""
        if depth > MAX_DEPTH:
            raise RecursionError(f"it is nested more than {MAX_DEPTH} deep")
        if isinstance(value, list):
            return [self._in(item, name, depth + 1, is_data=is_data) for item in value]
        if isinstance(value, dict):
            is_data = is_data or name == "structuredContent"
            kept = (
                "data" if value.get("type") in ("image", "audio") else "blob",
                *(() if is_data else _HANDLES),
            )
            return {
                key: item if key in kept else self._in(item, key, depth + 1, is_data=is_data)
                for key, item in value.items()
            }
        return self._in_text(value, name, is_data) if isinstance(value, str) else value

    def _in_text(self, text: str, name: str, is_data: bool) -> str:
        for secret in self._known:
            text = text.replace(secret, MASK)
        # A resource's uri is asked for again as it stands.
        if _IS_CURSOR.fullmatch(name) or (name == "uri" and not is_data):
            return mask_issued_tokens(text)
        if mask_tokens(text) == text:
            return text
        # Splitting must not come first: it could part a private key from its first line.
        pieces = _CURSOR.split(mask_issued_tokens(text))
        return "".join(piece if at % 2 else mask_tokens(piece) for at, piece in enumerate(pieces))
