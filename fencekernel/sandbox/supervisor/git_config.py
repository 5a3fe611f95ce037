"""Checks a repository's new settings against the keys in `rules/git-settings.yaml`."""

import os
import re
import subprocess
from collections.abc import Callable

from fencekernel.policy.path_patterns import expand_braces
from fencekernel.sandbox import host
from fencekernel.system import data
from fencekernel.text.display import shorten

_Setting = tuple[str, str | None]
_NETWORK_URL = re.compile(
    r"(?:https?|ssh|git|git\+ssh|ssh\+git)://(?![^/]*@-)[^-].*|(?:\w[\w.+-]*@)?\w[\w.-]*:(?!:|//).*"
)
_TIMEOUT_SECONDS = 30


class UnsafeSettingsError(Exception):
    """The settings could make git run a program. The message says which."""


def parse_settings(text: bytes) -> list[_Setting]:
    """Return the keys and values in order. git itself reads them, so that the two cannot disagree."""
    if not (git := host.find_tool("git")):
        raise UnsafeSettingsError("git's settings cannot be checked without the system's git")
    done = subprocess.run(
        [git, "config", "--no-includes", "--file", "-", "--list", "--null"],
        input=text,
        capture_output=True,
        cwd="/",
        env={"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull},
        timeout=_TIMEOUT_SECONDS,
    )
    if done.returncode or b"\0" in text:
        raise UnsafeSettingsError("these are not valid git settings")
    entries = (entry.partition("\n") for entry in os.fsdecode(done.stdout).split("\0")[:-1])
    return [(key, value if has_value else None) for key, has_value, value in entries]


def _names_for(key: str) -> set[str]:
    """Return the ways in which the list may write a key."""
    section, *subsection, name = key.split(".") if "." in key else ("", key)
    return {f"{section}.*.{name}"} if subsection else {key, f"{section}.*"}


def _remotes_in(settings: list[_Setting]) -> set[str]:
    return {key[7:-4] for key, value in settings if value and re.fullmatch(r"remote\..+\.url", key)}


class SettingsCheck:
    """Checks changes to settings. `could_hold_hooks` says whether the command could write in a folder."""

    def __init__(self, could_hold_hooks: Callable[[str], bool]) -> None:
        self._could_hold_hooks = could_hold_hooks
        table = data.load(data.folder("rules") / "git-settings.yaml")
        self._choices: dict[str, list[str]] = table["choices"]
        self._plain, self._urls, self._remotes = (
            {key for pattern in table[kind] for key in expand_braces(pattern)}
            for kind in ("plain", "urls", "remotes")
        )

    def checked(self, old_text: bytes, new_text: bytes, *, is_submodule: bool) -> bytes:
        """Return the text to store, or raise UnsafeSettingsError."""
        old, new = parse_settings(old_text) if old_text else [], parse_settings(new_text)
        text = new_text
        for key, value in set(new) - set(old):
            text = self._made_safe(text, key, os.fsencode(value or ""), is_submodule=is_submodule)
        # `git remote rename` leaves the old name in use for a moment, and git takes such a name for a path.
        gone = _remotes_in(old) - _remotes_in(new)
        for name in map(os.fsencode, gone):
            text = re.sub(rb"(?m)^\t(?i:remote|pushremote|pushdefault) = %s\n" % re.escape(name), b"", text)
        if text != new_text:
            new = parse_settings(text)
        # Order matters too, since the last value of a key wins.
        unlisted_before, unlisted = (
            [pair for pair in both if not self._is_listed(pair[0])] for both in (old, new)
        )
        if unlisted != unlisted_before:
            key = min(name for name, _ in set(unlisted) ^ set(unlisted_before) or unlisted)
            raise UnsafeSettingsError(f"git's setting {shorten(key, 80)} is not on the list of harmless ones")
        remotes = _remotes_in(new)
        for key, value in set(new) - {pair for pair in old if pair[1] not in gone}:
            if not self._is_safe(_names_for(key), value or "", remotes):
                raise UnsafeSettingsError(
                    f"this value of git's setting {shorten(key, 80)} could run a program"
                )
        return text

    def _made_safe(self, text: bytes, key: str, value: bytes, *, is_submodule: bool) -> bytes:
        """Adjust two settings that git writes by itself. The result is checked like any other."""
        # A link could lead this anywhere, and a submodule works without it.
        if key == "core.worktree" and is_submodule:
            return re.sub(rb"(?m)^\tworktree = .*\n", b"", text)
        # After `git clone FOLDER`: the folder could become a bare repository, but its .git is protected.
        path = os.fsdecode(value)
        if _names_for(key) & self._urls and not self._is_safe_url(path) and os.path.exists(f"{path}/.git"):
            safe = os.fsencode(os.path.normpath(f"{path}/.git"))
            return text.replace(b"url = %s\n" % value, b"url = %s\n" % safe)
        return text

    def _is_listed(self, key: str) -> bool:
        names = _names_for(key)
        return any(
            names.intersection(keys) for keys in (self._plain, self._urls, self._remotes, self._choices)
        )

    def _is_safe(self, names: set[str], value: str, remotes: set[str]) -> bool:
        if names & self._urls:
            return self._is_safe_url(value)
        if names & self._remotes:
            # git takes a name that is no remote's for a path.
            return value in (".", *remotes) or self._is_safe_url(value)
        return all(value in self._choices[name] for name in names.intersection(self._choices))

    def _is_safe_url(self, url: str) -> bool:
        if not url.isprintable():
            return False
        if _NETWORK_URL.fullmatch(url):
            return True
        # A push to a path runs the hooks there. git decodes %xx in a file: URL.
        path = url.removeprefix("file://").rstrip("/") if "%" not in url else "::"
        if ":" in path or path.startswith(("-", "~")):
            return False
        is_plain = path.startswith("/") and ".." not in path.split("/")
        return path.endswith(".git") or (is_plain and not self._could_hold_hooks(path))
