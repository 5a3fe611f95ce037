"""`make fuzz`: coverage-guided fuzzing of the launcher's request, from its packets to its typed form."""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import atheris

with atheris.instrument_imports(include=["fencekernel"]):
    from fencekernel.launcher.request import MAX_REQUEST_BYTES
    from fencekernel.system.channel import Channel
    from support.launch_request import REQUEST, is_accepted

VALID = REQUEST.to_message()


def parse(data):
    """Lines are packets. The input also replaces one field of a valid request, to reach later checks."""
    packets = iter(data.split(b"\n"))
    with suppress(ValueError, EOFError):
        message = Channel(SimpleNamespace(recv=lambda _: next(packets, b""))).receive(MAX_REQUEST_BYTES)
        is_accepted(message, len(data) % 5)
    try:
        value = json.loads(data[1:])
    except (ValueError, RecursionError):
        return
    for descriptors in (3, 4):
        is_accepted(VALID | {list(VALID)[data[0] % len(VALID)]: value}, descriptors)


with tempfile.TemporaryDirectory() as corpus:
    whole = json.dumps(VALID).encode()
    seeds = [b"." + whole, b"+" + whole[:50] + b"\n." + whole[50:]]
    seeds += [bytes([index]) + json.dumps(value).encode() for index, value in enumerate(VALID.values())]
    for number, seed in enumerate(seeds):
        Path(corpus, str(number)).write_bytes(seed)
    options = ["-max_total_time=60", "-timeout=5", "-artifact_prefix=build/"]
    atheris.Setup([sys.argv[0], corpus, *options, *sys.argv[1:]], parse)
    atheris.Fuzz()
