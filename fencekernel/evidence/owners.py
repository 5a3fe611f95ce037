"""Says whose a recording is, and lets that user read it."""

import hashlib
import os
import stat
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from fencekernel.evidence.chain import MAX_LINE_BYTES, is_part_name, parse_object
from fencekernel.system.files import open_stored, share_with

# An event comes after its call and its process's ancestors.
_MAX_LINES_BEFORE_EVENT = 256


class Owner(NamedTuple):
    """The host and the user of a session. Its id is not enough, since the agent chooses that."""

    host: str
    uid: int

    @property
    def suffix(self) -> str:
        """What follows the name of its folder, if another owner's session has the plain name."""
        return f"@{self.uid}-{hashlib.sha256(ascii(self.host).encode()).hexdigest()[:8]}"


def owner_of_part(part: str | os.PathLike[str]) -> Owner | None:
    """Return the owner that the header names. In the first release it named none, so use the first event."""
    recorder = ""
    with suppress(OSError), open(part, "rb", opener=open_stored) as file:
        for line in islice(iter(lambda: file.readline(MAX_LINE_BYTES), b""), _MAX_LINES_BEFORE_EVENT):
            record = parse_object(line)
            if record.get("type") == "recording" and "uid" not in record:
                recorder = str(record.get("host", ""))
            elif record.get("type") in ("recording", "event") and type(record.get("uid")) is int:
                return (
                    Owner(str(record.get("node", recorder)), record["uid"])
                    if 0 <= record["uid"] < 1 << 32
                    else None
                )
    return None


def first_owner(folder: str) -> Owner | None:
    with suppress(OSError, ValueError):
        return owner_of_part(f"{folder}/{min(filter(is_part_name, os.listdir(folder)))}")
    return None


def is_shared(folder: str) -> bool:
    with suppress(OSError):
        return (
            "system.posix_acl_access" in os.listxattr(folder) and not os.stat(folder).st_mode & stat.S_IRWXO
        )
    return False


def share_recording(folder: str) -> None:
    """Let the user whose session it is read a recording, if that user is this host's."""
    owner = first_owner(folder)
    if owner is None or owner.host != os.uname().nodename or owner.uid in (0, os.geteuid()):
        return
    for name in (entry.name for entry in os.scandir(folder) if entry.is_file(follow_symlinks=False)):
        if owner_of_part(f"{folder}/{name.partition('.')[0]}.jsonl") == owner:
            share_with(f"{folder}/{name}", owner.uid)
        else:
            os.chmod(f"{folder}/{name}", 0o600)
    share_with(folder, owner.uid)
