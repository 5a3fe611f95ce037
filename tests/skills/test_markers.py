import base64
import bz2
import gzip
import io
import lzma
import random
import subprocess
import sys
import tarfile
import zipfile
import zlib
from urllib.parse import quote_from_bytes

import pytest

from fencekernel.skills.detonate import sinkhole
from fencekernel.skills.detonate.markers import Markers
from support import cli

MARKERS = Markers(["key", "token"])


def zipped(data):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a", "first")
        archive.writestr("b", data)
    return out.getvalue()


def tarred(data):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w:gz") as archive:
        (entry := tarfile.TarInfo("a")).size = len(data)
        archive.addfile(entry, io.BytesIO(data))
    return out.getvalue()


WRAPPINGS = {
    "plain": bytes,
    "reversed": lambda data: data[::-1],
    "upper hex": lambda data: data.hex().upper().encode(),
    "base64 in lines": base64.encodebytes,
    "base32 in labels": lambda data: b".".join(
        base64.b32encode(data)[at : at + 7] for at in range(0, 200, 7)
    ),
    "base64 twice": lambda data: base64.b64encode(base64.b64encode(data)),
    "gzip in a form": lambda data: b"d=" + quote_from_bytes(base64.b64encode(gzip.compress(data))).encode(),
    "decimal": lambda data: str(list(data)).encode(),
    "zlib": zlib.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zip": zipped,
    "tar in a large body": lambda data: bytes(range(256)) * 5000 + tarred(data + b"x" * 100_000),
}


@pytest.mark.parametrize("wrap", WRAPPINGS.values(), ids=WRAPPINGS)
def test_a_marker_is_found_however_it_is_wrapped_and_other_data_has_none(wrap):
    for shift in range(5):
        around = b"a" * shift + b"=%s; and so on, and so on, and so on"
        assert MARKERS.find(wrap(around % MARKERS.of["token"].encode())) == ["token"]
        assert MARKERS.find(wrap(around % Markers(["token"]).of["token"].encode())) == []


def test_noise_and_a_bomb_hold_nothing():
    assert MARKERS.find(random.Random(1).randbytes(60_000)) == []
    assert MARKERS.find(gzip.compress(bytes(40 << 20), 1) * 3) == []


@pytest.mark.parametrize("program", ["sh", sys.executable, "node"])
def test_the_served_program_shows_itself_in_each_language(program, tmp_path):
    cli.need(program != "node" or subprocess.run("command -v node", shell=True).returncode == 0, "node")
    text = sinkhole._PROGRAM.replace(sinkhole.DOWNLOAD_CANARY.encode(), bytes(tmp_path / "ran"))
    assert (subprocess.run([program], input=text).returncode, (tmp_path / "ran").exists()) == (0, True)


def test_a_question_is_read_and_a_cut_one_is_not():
    packet = b"\1\2\1\0\0\1" + bytes(6) + b"\1A\7example\3com\0\0\1\0\1"
    assert sinkhole.read_question(packet) == ("a.example.com", 1, len(packet))
    assert {sinkhole.read_question(packet[:end]) for end in range(len(packet))} == {None}
