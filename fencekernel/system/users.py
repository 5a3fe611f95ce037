"""Finds the user and the home folder that a command is about."""

import glob
import os
import pwd
from contextlib import suppress

from fencekernel.model.errors import InputError

_CAP_DAC_READ_SEARCH = 2


def find_user(name: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except (KeyError, OverflowError, ValueError):
        raise InputError(f"there is no user {name!r} on this host", hint="check --user") from None


def name_of_user(uid: int | None) -> str | None:
    with suppress(KeyError, OverflowError):
        return None if uid is None else pwd.getpwuid(uid).pw_name
    return None


def sudo_caller() -> str | None:
    return os.environ.get("SUDO_USER") if os.geteuid() == 0 else None


def local_home(home: str | None, user: str | None) -> str:
    """Return the home that --home or --user names, or else the caller's. Under sudo that is not $HOME."""
    if home:
        return os.path.abspath(home)
    if name := user or sudo_caller():
        return find_user(name).pw_dir
    return os.path.abspath(os.path.expanduser("~"))


def has_capability(number: int) -> bool:
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        effective = next((line.split()[1] for line in status if line.startswith(b"CapEff:")), b"0")
        return bool(int(effective, 16) >> number & 1)
    return False


def homes_to_search(home: str | None, user: str | None) -> list[str]:
    """Return the named home; or with none named, every home that the caller may read."""
    own = local_home(home, user)
    if home or user or not (os.geteuid() == 0 or has_capability(_CAP_DAC_READ_SEARCH)):
        return [own]
    # A directory service may not list its users.
    listed = (entry.pw_dir for entry in pwd.getpwall())
    return list(dict.fromkeys([own, *listed, *sorted(glob.glob("/home/*"))]))
