"""Adds to a manifest's text, and leaves its comments and its layout as they are."""

import json
import textwrap
from collections.abc import Sequence

import yaml

from fencekernel.model.errors import InputError
from fencekernel.system.data import LOADER
from fencekernel.system.yamlfile import is_null

_WIDTH = 108
# A longer list is wrapped instead of having one entry per line.
_MAX_LINES = 6


def _quoted(entry: str) -> str:
    is_plain = entry[0].isalpha() and entry.replace("-", "").replace(".", "").isalnum()
    return entry if is_plain and yaml.safe_load(entry) == entry else json.dumps(entry, ensure_ascii=False)


def _flow(value: Sequence[str] | bool) -> str:
    return "true" if isinstance(value, bool) else f"[{', '.join(map(_quoted, value))}]"


def _block(keys: Sequence[str], value: Sequence[str] | bool, indent: int) -> str:
    lines = [f"{' ' * (indent + 2 * depth)}{key}:" for depth, key in enumerate(keys)]
    inner = " " * (indent + 2 * len(keys))
    if isinstance(value, bool) or len(lines[-1]) + len(_flow(value)) < _WIDTH:
        lines[-1] += f" {_flow(value)}"
    elif len(value) <= _MAX_LINES:
        lines += [f"{inner}- {_quoted(entry)}" for entry in value]
    else:
        # A space inside an entry must not become a line break.
        words = " ".join(_quoted(entry).replace(" ", "\0") + "," for entry in value)
        wrapped = textwrap.wrap(words, _WIDTH - len(inner), break_long_words=False, break_on_hyphens=False)
        lines[-1] += " ["
        lines += [inner + line.replace("\0", " ") for line in wrapped]
        lines[-1] = lines[-1][:-1] + "]"
    return "".join(f"{line}\n" for line in lines)


def _next_line(text: str, node: yaml.Node) -> int:
    """Return where the line after a node's last one begins."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return text.index("\n", max(node.end_mark.index - 1, node.start_mark.index)) + 1


def check_editable(text: str, source: str) -> None:
    for event in yaml.parse(text, LOADER):
        if isinstance(event, yaml.AliasEvent) and event.start_mark:
            message = "has an alias, so an entry that is added to one list could also change another"
            line = event.start_mark.line + 1
            raise InputError(message, source=source, line=line, hint="write the list out")


def extended(text: str, key: str, value: Sequence[str] | bool) -> str:
    """Add the entries `value` to the list at the dotted `key`, or set that flag."""
    if not value:
        return text
    text, keys = text.removesuffix("\n") + "\n", key.split(".")
    node = next(root for root in yaml.compose_all(text, LOADER) if not is_null(root))
    while keys and isinstance(node, yaml.MappingNode):
        child = next((item for name, item in node.value if name.value == keys[0]), None)
        if child is None:
            break
        node, keys = child, keys[1:]
    start, end = node.start_mark.index, node.end_mark.index
    nested = "".join(f"{{{name}: " for name in keys) + _flow(value) + "}" * len(keys)
    if isinstance(node, yaml.CollectionNode) and node.flow_style:
        start = end = text.index("{" if keys else "[", start) + 1
        added = nested[1:-1] + (", " if node.value else "")
    elif isinstance(node, yaml.MappingNode):
        start = end = _next_line(text, node)
        added = _block(keys, value, node.value[0][0].start_mark.column)
    elif isinstance(node, yaml.SequenceNode) and not isinstance(value, bool):
        start = end = _next_line(text, node)
        line = text[: node.value[-1].start_mark.index].rpartition("\n")[2]
        added = "".join(f"{' ' * (len(line) - len(line.lstrip()))}- {_quoted(entry)}\n" for entry in value)
    elif keys or isinstance(value, bool) or is_null(node):
        added = f" {nested}" if start == end else nested
    else:
        added = _flow([node.value, *value])
    return text[:start] + added + text[end:]
