"""Says whether a tool call named the file or the host that its processes touched."""

import re
from fnmatch import fnmatchcase
from functools import cached_property
from ipaddress import IPv4Network, IPv6Network

from fencekernel.agents.programs import base_name, program_list
from fencekernel.model.paths import absolute
from fencekernel.model.session import ToolCall
from fencekernel.policy.network import Destination, parse_destination

_WORD = re.compile(r"[^\s\"'`;&|<>()=,:\\]+")
_QUOTED = re.compile(r"""(?=["']([^"'\n]{1,512})["'])""")
_URL = re.compile(r"(?<![a-z0-9+.-])[a-z][a-z0-9+.-]{0,15}://[^\s\"'`<>]+", re.IGNORECASE)
_HOST = re.compile(
    r"(?<![\w.:-])(?:\[[0-9a-fA-F:]{2,39}\]|[0-9a-fA-F]{0,4}:[0-9a-fA-F]{0,4}:[0-9a-fA-F:]{1,34}|[\w-]{1,63}(?:\.[\w-]{1,63}){1,8}|localhost)(?::\d{1,5})?"
)
_HOME_VARIABLE = re.compile(r"\$HOME\b|\$\{HOME\}")
_OTHER_FOLDER = re.compile(r"""\s(?:-C ?|--directory[ =])["']?([^\s"';&|]+)""")
_DETACHING = re.compile(
    r"(?<![&>|<])&(?![&>])|\b(?:nohup|setsid|disown|tmux|screen|daemonize)\b|--(?:daemon|detach)"
)


class Mentions:
    """The paths, programs and hosts that one call's text mentions."""

    def __init__(self, call: ToolCall, workspace: str | None, home: str | None) -> None:
        self._call, self._home = call, home
        self._folder = call.cwd or workspace
        self._text = _HOME_VARIABLE.sub("~", "\n".join(call.commands))
        self._paths: dict[str | None, tuple[set[str], list[str]]] = {}

    @cached_property
    def _words(self) -> set[str]:
        unquoted = self._text.replace('"', "").replace("'", "")
        spaced = {word.replace("\0", " ") for word in _WORD.findall(unquoted.replace("\\ ", "\0"))}
        words = {*_WORD.findall(self._text), *spaced, *_QUOTED.findall(self._text), *self._call.paths}
        return {word.removeprefix("@") for word in words} - {""}

    @cached_property
    def programs(self) -> set[str]:
        return {base_name(word) for word in self._words}

    def _resolved(self, cwd: str | None) -> tuple[set[str], list[str]]:
        """Return the words as paths, and the globs among them. `cwd` counts too, in case of a `cd`."""
        if cwd not in self._paths:
            if len(self._paths) > 64:
                self._paths.clear()
            folders, home = {self._folder, cwd}, self._home or "/*"
            # As in `tar -C ~ .aws`.
            folders |= {
                absolute(other, self._folder, home) for other in _OTHER_FOLDER.findall(self._text)[:4]
            }
            paths = {path for word in self._words for base in folders if (path := absolute(word, base, home))}
            self._paths[cwd] = paths, [path for path in paths if re.search(r"[*?]", path) and len(path) < 512]
        return self._paths[cwd]

    def names(self, path: str, cwd: str | None) -> bool:
        paths, patterns = self._resolved(cwd)
        return path in paths or any(_shell_matches(path, pattern) for pattern in patterns)

    @property
    def exact_paths(self) -> set[str]:
        return self._resolved(None)[0]

    @cached_property
    def _destinations(self) -> tuple[list[Destination], list[Destination]]:
        """Return the destinations written as URLs, and the other words that could be hosts."""
        text = "\n".join((self._text, *self._call.urls))
        urls = [found for url in _URL.findall(text) if (found := parse_destination(url))]
        return urls, [found for word in set(_HOST.findall(text)) if (found := parse_destination(word))]

    def names_address(self, address: Destination) -> bool:
        urls, words = self._destinations
        if isinstance(address.host, str):
            return any(named.host == address.host for named in urls + words)
        return any(
            named._replace(port=None).covers(address)
            for named in urls + words
            if isinstance(named.host, IPv4Network | IPv6Network) or named.host == "localhost"
        )

    def may_name_address(self, address: Destination, argv: list[str]) -> bool:
        """Return whether a host name in the call could be this address's. An audit record has no name."""
        urls, words = self._destinations
        if any(isinstance(url.host, str) and url.port in (None, address.port) for url in urls):
            return True
        # `report.md` looks like a host too, so a bare name counts only where a fetching program was given it.
        given = " ".join(argv[1:]) if base_name(argv[0] if argv else "") in program_list("fetchers") else ""
        return any(isinstance(word.host, str) and word.host in given for word in words)

    @cached_property
    def detaches(self) -> bool:
        return _DETACHING.search(self._text) is not None


def _shell_matches(path: str, pattern: str) -> bool:
    """Match as a shell does: * stays within one name, and skips hidden names."""
    if pattern.startswith("/*/."):
        return fnmatchcase(path, pattern)
    names, wanted = path.split("/"), pattern.split("/")
    return len(names) == len(wanted) and all(
        fnmatchcase(name, glob) and (name[:1] != "." or glob[:1] == ".")
        for name, glob in zip(names, wanted, strict=True)
    )
