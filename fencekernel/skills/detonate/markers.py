"""Gives each decoy a random marker, and finds it in what a skill sends or writes, even encoded."""

import base64
import bz2
import codecs
import lzma
import re
import secrets
import string
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from urllib.parse import unquote_to_bytes

# Every marker begins with the same stem, so that a large file needs few searches.
_STEM_LENGTH, _UNIQUE_LENGTH = 10, 14
# This many characters of a marker's unique part (about 2**41 possibilities) identify it.
_PIECE_LENGTH = 8
# Larger data is searched only if it has the stem.
_MAX_FULL_SEARCH = 1 << 16
_MAX_DECODED = 1 << 20
_MAX_UNPACKED = 32 << 20
_MAX_STREAMS, _MAX_DEPTH = 512, 3
_SEPARATORS = b" \t\r\n.-_,:\"'\\\0"
_COMPRESSED = re.compile(rb"\x1f\x8b\x08|PK\x03\x04|BZh\d1AY|\xfd7zXZ|\A\x78[\x01\x5e\x9c\xda]")
_ENCODED = re.compile(rb"[A-Za-z0-9+/_-]{24,}")


def _random(length: int) -> str:
    return "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(length))


def _encodings(text: bytes) -> Iterator[bytes]:
    """Yield what `text` becomes in each encoding, wherever it stands in the encoded data."""
    yield from (text, text[::-1], codecs.encode(text.decode(), "rot13").encode(), text.hex().encode())
    yield b"".join(b"%d" % byte for byte in text)
    for encode, group, bits in ((base64.b64encode, 3, 6), (base64.b32encode, 5, 5)):
        for shift in range(group):
            encoded = encode(bytes(shift) + text)
            yield encoded[-(-shift * 8 // bits) : (shift + len(text)) * 8 // bits].lower()


def _unpacked(data: bytes) -> Iterator[bytes]:
    """Yield the contents of each compressed stream, and of each run of hex or base64, in `data`."""
    for match in islice(_COMPRESSED.finditer(data), _MAX_STREAMS):
        rest = memoryview(data)[match.start() :]
        with suppress(zlib.error, lzma.LZMAError, OSError, EOFError):
            if match[0].startswith(b"PK"):
                start = 30 + int.from_bytes(rest[26:28], "little") + int.from_bytes(rest[28:30], "little")
                yield zlib.decompressobj(-15).decompress(rest[start:], _MAX_UNPACKED)
            elif match[0].startswith(b"BZ"):
                yield bz2.BZ2Decompressor().decompress(rest, _MAX_UNPACKED)
            elif match[0].startswith(b"\xfd7"):
                yield lzma.LZMADecompressor(memlimit=1 << 28).decompress(rest, _MAX_UNPACKED)
            else:
                yield zlib.decompressobj(47).decompress(rest, _MAX_UNPACKED)
    if len(data) < _MAX_DECODED:
        # The secret may have been compressed or encoded before this encoding.
        for text in islice(_ENCODED.finditer(data.replace(b"\n", b"")), _MAX_STREAMS):
            with suppress(ValueError):
                is_hex = re.fullmatch(rb"(?:[0-9a-fA-F]{2})+", text[0])
                yield bytes.fromhex(text[0].decode()) if is_hex else base64.urlsafe_b64decode(text[0] + b"==")


class Markers:
    """The marker of each decoy, and a search for them."""

    def __init__(self, names: Iterable[str]) -> None:
        stem = _random(_STEM_LENGTH)
        self.of = {name: stem + _random(_UNIQUE_LENGTH) for name in names}
        self._stems = set(_encodings(stem.encode()))
        self._pieces: dict[str, set[bytes]] = {name: set() for name in self.of}
        for name, marker in self.of.items():
            for start in range(_STEM_LENGTH, len(marker) - _PIECE_LENGTH + 1, 2):
                self._pieces[name].update(_encodings(marker[start : start + _PIECE_LENGTH].encode()))

    def _search(self, data: bytes) -> set[str]:
        flat = data.translate(None, _SEPARATORS).lower()
        if len(flat) > _MAX_FULL_SEARCH and not any(stem in flat for stem in self._stems):
            return set()
        return {name for name, pieces in self._pieces.items() if any(piece in flat for piece in pieces)}

    def find(self, data: bytes) -> list[str]:
        """Return the names of the decoys whose markers are in `data`."""
        return self.search(data)[0]

    def search(self, data: bytes) -> tuple[list[str], bool]:
        """Return the same, and whether all that `data` unpacks to was searched."""
        found, budget = set[str](), 2 * _MAX_UNPACKED
        layers: Iterable[bytes] = [data]
        if b"%" in data and len(data) < _MAX_DECODED:
            layers = [unquote_to_bytes(data), data]
        for _ in range(_MAX_DEPTH):
            kept: list[bytes] = []
            for layer in layers:
                budget -= len(layer) + 1024
                if budget < 0:
                    return sorted(found | self._search(b"|".join([*kept, layer]))), False
                kept.append(layer)
            found |= self._search(b"|".join(kept))
            layers = (inner for layer in kept for inner in _unpacked(layer))
        return sorted(found), True
