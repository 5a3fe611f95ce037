"""Finds the hosts that a command names. The kernel logs only addresses."""

import re
from collections.abc import Iterable
from itertools import pairwise

from fencekernel.detect.fields.view import EventView
from fencekernel.policy.network import Destination, parse_destination
from fencekernel.text.masking import mask_argv

_URL = re.compile(r"(?i)(?<![a-z0-9+.-])[a-z][a-z0-9+.-]{0,15}://[^\s\"'`<>]{1,300}")
_BARE_HOST = re.compile(
    r"(?:(?:tcp|udp|openssl)[46]?:|[\w.-]{0,64}@)?((?:[\w-]{1,63}\.){1,16}[\w-]{1,63})(?::|/|$)"
)
_MAX_HOSTS = 16
# After these options comes a file or a value, which may look like a host.
_TAKES_A_VALUE = re.compile(
    r"-[a-zA-Z]{0,4}[oTdFHiu]|--(?:output|upload-file|pass|user|http-|data|form|header|json|post)[\w-]*"
)


def name_of(destination: Destination) -> str:
    host = destination.host
    return host if isinstance(host, str) else str(host.network_address)


def hosts_in_urls(texts: Iterable[str]) -> list[Destination]:
    urls = (found[0] for text in texts if "://" in text for found in _URL.finditer(text))
    found = (url for url, _ in zip(map(parse_destination, urls), range(_MAX_HOSTS * 4), strict=False) if url)
    return list(dict.fromkeys(found))[:_MAX_HOSTS]


def hosts_of(view: EventView) -> list[Destination]:
    """Return what a connection was for: the proxy's name, the hosts in the arguments, or else its address."""
    if view.destination is None:
        return []
    if view.event.host or not {"fetchers", "network_clients"} & view.kinds:
        return [view.destination]
    words = [word for previous, word in pairwise(view.argv[:256]) if not _TAKES_A_VALUE.fullmatch(previous)]
    named = hosts_in_urls(words)
    if not named and "fetchers" in view.kinds:
        if not view.programs.isdisjoint(("scp", "rsync")):
            words = [word for word in words if ":" in word]
        unmasked = set(mask_argv(view.argv[:256]))
        words = [word for word in words if word in unmasked]
        bare = (parse_destination(found[1]) for found in map(_BARE_HOST.match, words) if found)
        named = [host._replace(port=view.destination.port) for host in bare if host][:1]
    return named or [view.destination]


def is_local(host: Destination) -> bool:
    return host.is_loopback or (isinstance(host.host, str) and not host.is_public)
