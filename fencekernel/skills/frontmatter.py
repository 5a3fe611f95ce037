"""Checks the front matter of a SKILL.md against the Agent Skills specification."""

import re
from typing import Any, NamedTuple

import yaml

from fencekernel.model.errors import InputError
from fencekernel.system import yamlfile
from fencekernel.system.yamlfile import YamlFile, describe

_MAX_LENGTHS = {"name": 64, "description": 1024, "compatibility": 500, "license": None, "allowed-tools": None}
_BLOCK = re.compile(r"(?s)---[ \t]*(\r?\n.*?\n|\r?\n)---[ \t]*(?:\r?\n|\Z)")


class FrontMatter(NamedTuple):
    values: dict[str, Any]
    errors: list[InputError]
    # Keys that the specification lacks. Some agents have their own.
    extras: list[InputError]


def read_front_matter(text: str, source: str, folder_name: str) -> FrontMatter:
    block = _BLOCK.match(text)
    if block is None:
        hint = "begin with a line of ---, then `name:` and `description:`, then another line of ---"
        raise InputError("has no front matter", source=source, line=1, hint=hint)
    file = YamlFile(source, block[1])
    found = file.pairs(next(iter(file.documents), None), "the front matter")
    result = FrontMatter({}, [], [])
    for key in ("name", "description"):
        if key not in found:
            result.errors.append(file.error(None, f"has no {key}", f"add a line `{key}: …`"))
    for key, (key_node, node) in found.items():
        is_text = key != "metadata" and isinstance(node, yaml.ScalarNode)
        result.values[key] = node.value if is_text else file.construct(node)
        if key not in (*_MAX_LENGTHS, "metadata"):
            message = f"the specification has no key {describe(key_node)}"
            result.extras.append(file.error(key_node, message, "move it under metadata"))
        elif problem := _problem(key, node, folder_name):
            result.errors.append(file.error(key_node, *problem))
    return result


def _problem(key: str, node: yaml.Node, folder_name: str) -> tuple[str, str] | None:
    if key == "metadata":
        is_flat = isinstance(node, yaml.MappingNode) and all(
            isinstance(each, yaml.ScalarNode) for _, each in node.value
        )
        return None if is_flat else ("metadata must map text to text", "write indented `key: value` lines")
    if not isinstance(node, yaml.ScalarNode) or yamlfile.is_null(node) or not node.value.strip():
        hint = (
            "write the tools on one line, with spaces between"
            if key == "allowed-tools"
            else "write it as text"
        )
        return f"{key} must be text, not {describe(node)}", hint
    text, longest = node.value, _MAX_LENGTHS[key]
    if longest and len(text) > longest:
        return f"{key} has {len(text):,} characters, and may have {longest:,}", "shorten it"
    if key == "name" and not (text == text.lower() and all(part.isalnum() for part in text.split("-"))):
        return (
            f"the name {describe(node)} is not lower-case letters and digits with single hyphens",
            "write it like pdf-tools",
        )
    if key == "name" and text != folder_name:
        return f"the name {describe(node)} is not its folder's, {folder_name!r}", "rename one of them"
    return None
