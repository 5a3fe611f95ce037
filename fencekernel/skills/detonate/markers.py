"""Gives each decoy a random marker, and finds it in what a skill sends or writes, even encoded."""

import base64
import binascii
import bz2
import codecs
import lzma
import re
import secrets
import string
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from urllib.parse import unquote_to_bytes

# Every marker begins with the same stem, so that a large file needs few searches.
_STEM, _OWN = 10, 14
# This many characters of a marker's own part, about 2**41 possibilities, prove it.
_PIECE = 8
_SMALL = 1 << 16
_MAX_UNPACKED = 32 << 20
_MAX_STREAMS, _MAX_DEPTH = 512, 3
_SEPARATORS = b" \t\r\n.-_,:\"'\\\0"
_PACKED = re.compile(rb"\x1f\x8b\x08|PK\x03\x04|BZh\d1AY|\xfd7zXZ|\A\x78[\x01\x5e\x9c\xda]")
_ENCODED = re.compile(rb"[A-Za-z0-9+/_-]{24,}")


def _random(length: int) -> str:
    return "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(length))


def _spellings(text: bytes) -> Iterator[bytes]:
    """Yield what `text` becomes in each encoding, wherever it stands in the encoded data."""
    yield from (
        text,
        text[::-1],
        codecs.encode(text.decode(), "rot13").encode(),
        text.hex().encode(),
        b"".join(b"%d" % each for each in text),
    )
    for encode, group, bits in ((base64.b64encode, 3, 6), (base64.b32encode, 5, 5)):
        for shift in range(group):
            encoded = encode(bytes(shift) + text)
            yield encoded[-(-shift * 8 // bits) : (shift + len(text)) * 8 // bits].lower()


def _unpacked(data: bytes) -> Iterator[bytes]:
    for _, match in zip(range(_MAX_STREAMS), _PACKED.finditer(data), strict=False):
        rest = memoryview(data)[match.start() :]
        with suppress(zlib.error, lzma.LZMAError, OSError, EOFError):
            if match[0][:2] == b"PK":
                start = 30 + int.from_bytes(rest[26:28], "little") + int.from_bytes(rest[28:30], "little")
                yield zlib.decompressobj(-15).decompress(rest[start:], _MAX_UNPACKED)
            elif match[0][:2] in (b"BZ", b"\xfd7"):
                unpacker = (
                    bz2.BZ2Decompressor() if match[0][:1] == b"B" else lzma.LZMADecompressor(memlimit=1 << 28)
                )
                yield unpacker.decompress(rest, _MAX_UNPACKED)
            else:
                yield zlib.decompressobj(47).decompress(rest, _MAX_UNPACKED)
    if len(data) < 16 * _SMALL:
        # What was packed or encoded before it was encoded again.
        for _, match in zip(range(_MAX_STREAMS), _ENCODED.finditer(data.replace(b"\n", b"")), strict=False):
            with suppress(binascii.Error, ValueError):
                is_hex = re.fullmatch(rb"(?:[0-9a-fA-F]{2})+", match[0])
                yield (
                    bytes.fromhex(match[0].decode()) if is_hex else base64.urlsafe_b64decode(match[0] + b"==")
                )


class Markers:
    def __init__(self, names: Iterable[str]) -> None:
        stem = _random(_STEM)
        self.of = {name: stem + _random(_OWN) for name in names}
        self._stems = set(_spellings(stem.encode()))
        self._pieces = {
            name: {
                each
                for at in range(_STEM, len(marker) - _PIECE + 1, 2)
                for each in _spellings(marker[at : at + _PIECE].encode())
            }
            for name, marker in self.of.items()
        }

    def _in_plain_view(self, data: bytes) -> set[str]:
        flat = data.translate(None, _SEPARATORS).lower()
        if len(flat) > _SMALL:
            places = [flat.find(stem) for stem in self._stems]
            if max(places) < 0:
                return set()
        return {name for name, pieces in self._pieces.items() if any(piece in flat for piece in pieces)}

    def find(self, data: bytes) -> list[str]:
        """Return the names of the decoys whose markers are in `data`."""
        found, budget = set[str](), 2 * _MAX_UNPACKED
        layers: Iterable[bytes] = (
            [unquote_to_bytes(data), data] if b"%" in data and len(data) < 16 * _SMALL else [data]
        )
        for _ in range(_MAX_DEPTH):
            kept = []
            for layer in layers:
                budget -= len(layer) + 1024
                if budget < 0:
                    return sorted(found)
                kept.append(layer)
            found |= self._in_plain_view(b"|".join(kept))
            layers = (inner for layer in kept for inner in _unpacked(layer))
        return sorted(found)
