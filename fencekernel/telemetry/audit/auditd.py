"""Reads auditd's settings on this host."""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path

SETTINGS = "/etc/audit/auditd.conf"


def parse_settings(text: str) -> dict[str, str]:
    return dict(re.findall(r"(?m)^\s*(\w+)\s*=\s*(\S+)", text))


@cache
def log_file() -> str:
    with suppress(OSError, KeyError):
        return parse_settings(Path(SETTINGS).read_text(errors="replace"))["log_file"]
    return "/var/log/audit/audit.log"
