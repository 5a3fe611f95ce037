"""Makes raw audit records safe to show as evidence, masking the secrets in their hex fields too."""

import re

from fencekernel.text.display import from_bytes, printable
from fencekernel.text.masking import mask, mask_argv, mask_name

_HEX_STRING = re.compile(
    r"(?<= )(name|cwd|exe|comm|cmd|saddr|data|target)=((?:[0-9A-F]{2}){6,})(?![0-9A-Za-z])"
)
_TYPE = re.compile(r"(?:node=.*? )?type=(\S+) msg=audit\([^)]*\):")


def _mask_hex(match: re.Match[str]) -> str:
    decoded = from_bytes(bytes.fromhex(match[2])).replace("\0", " ")
    if match[1] != "data" and mask_name(decoded) == decoded:
        return match[0]
    return f'{match[1]}="{mask(decoded)}"'


def printable_records(raw: bytes, given_argv: list[str] | None, *, masked: bool) -> list[str]:
    """Return an event's audit records as lines. `given_argv` is the arguments that were decoded from them."""
    lines = [from_bytes(line).replace("\x1d", " ") for line in raw.split(b"\n") if line]
    if not masked:
        return [printable(line) for line in lines]
    # Arguments may be in hex, which anyone can decode, so the masked ones replace them.
    argv = mask_argv(given_argv) if given_argv else None
    shown, has_arguments = [], False
    for line in lines:
        header = _TYPE.match(line)
        kind = header[1] if header else ""
        if header and kind == "EXECVE" and argv != given_argv:
            arguments = " ".join(f'a{index}="{word}"' for index, word in enumerate(argv or ()))
            if not has_arguments:
                shown.append(f"{header[0]} argc={len(argv or ())} {arguments}")
            has_arguments = True
        elif kind == "EXECVE":
            shown.append(line)
        # The process title is cut at 128 bytes, where a secret may no longer be recognised.
        elif kind != "PROCTITLE":
            shown.append(mask(_HEX_STRING.sub(_mask_hex, line)))
    return [printable(line) for line in shown]
