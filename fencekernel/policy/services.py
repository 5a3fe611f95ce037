"""Describes the web APIs whose keys a run's proxy holds, so that the command has only stand-ins."""

import json
import re
from functools import cache
from typing import NamedTuple

import yaml

from fencekernel.policy.network import Destination, parse_destination
from fencekernel.system import data
from fencekernel.system.yamlfile import YamlFile

_VARIABLE = (r"[A-Za-z_][A-Za-z0-9_]{0,127}", "a variable's name, like MY_TOKEN")
_FORMS = {
    "url": (r"https://[^\s/?#@\\]+(?:/[!$-;=@-~]*)?", "an https URL with no login or query"),
    "url_variable": _VARIABLE,
    "key_variable": _VARIABLE,
    "header": (r"[A-Za-z][A-Za-z0-9-]{0,63}", "a header's name, like X-Token"),
}


class Service(NamedTuple):
    """An API, the variable from which its clients take its address, and the one with its key."""

    url: str
    url_variable: str
    key_variable: str
    # The header that carries the key, if it is none of the usual ones.
    header: str = ""

    @property
    def destination(self) -> Destination:
        return parse_destination(self.url) or Destination("none.invalid")

    @property
    def has_valid_url(self) -> bool:
        return bool(re.fullmatch(_FORMS["url"][0], self.url) and parse_destination(self.url))


@cache
def built_in_services() -> list[Service]:
    listed = data.load(data.folder("profiles") / "services.yaml")["services"]
    return [Service(entry["url"], entry["url_variable"], key) for entry in listed for key in entry["keys"]]


def read_service(file: YamlFile, node: yaml.Node) -> Service:
    """Read one entry of a manifest's `network.services`."""
    values = {}
    for key, value in file.mapping(node, _FORMS, "a service").items():
        pattern, expected = _FORMS[key]
        values[key] = file.text(value, key)
        if not re.fullmatch(pattern, values[key]) or (key == "url" and not parse_destination(values[key])):
            raise file.error(value, f"a service's {key} is not valid", f"write {expected}")
    if missing := [key for key in Service._fields[:3] if key not in values]:
        raise file.error(node, f"this service has no {missing[0]}", f"add it: {_FORMS[missing[0]][1]}")
    return Service(**values)


def service_in(entry_text: str) -> Service:
    return Service(**json.loads(entry_text))
