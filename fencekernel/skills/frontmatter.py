"""Checks the front matter of a SKILL.md against the Agent Skills specification."""

import json
import re
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from yaml import MappingNode, Node, ScalarNode

from fencekernel.model.errors import InputError
from fencekernel.system.yamlfile import YamlFile, describe, is_null

_MAX_LENGTHS = {"name": 64, "description": 1024, "compatibility": 500, "license": None, "allowed-tools": None}
_ENTRY = re.compile(r"(?m)^([\w-]{1,64}):(.*(?:\n(?![\w-]{1,64}:).*)*)")
_MAX_KEYS = 100
_BLOCK = re.compile(r"(?s)---[ \t]*([\r\n].*?(?<=[\r\n]))---[ \t]*(?:\r\n?|\n|\Z)")


class FrontMatter(NamedTuple):
    """The values of the front matter, and what is wrong with them."""

    values: dict[str, Any]
    errors: list[InputError]
    # Keys that are not in the specification. These are not errors, since some agents define their own.
    unknown_keys: list[InputError]


def front_matter_text(text: str) -> str:
    """Return the front matter with its two lines of dashes, or nothing."""
    block = _BLOCK.match(text)
    return block[0] if block else ""


def read_front_matter(text: str, source: str, folder_name: str | None) -> FrontMatter:
    block = _BLOCK.match(text)
    if block is None:
        hint = "begin with a line of ---, then `name:` and `description:`, then another line of ---"
        raise InputError("has no front matter", source=source, line=1, hint=hint)
    result = FrontMatter({}, [], [])
    try:
        file = YamlFile(source, block[1])
        found = file.pairs(next(iter(file.documents), None), "the front matter")
    except InputError as error:
        # Claude Code loads such a skill all the same, so what it asks for must still be shown.
        file, found = _read_each_key(block[1], source)
        if not found:
            raise
        result.errors.append(error)
    for key in ("name", "description"):
        if key not in found:
            result.errors.append(file.error(None, f"has no {key}", f"add a line `{key}: …`"))
    for key, (key_node, node) in found.items():
        is_text = key != "metadata" and isinstance(node, ScalarNode)
        result.values[key] = node.value if is_text else file.construct(node)
        if key == "hooks":
            continue
        if key not in (*_MAX_LENGTHS, "metadata"):
            message = f"the specification has no key {describe(key_node)}"
            result.unknown_keys.append(file.error(key_node, message, "move it under metadata"))
        elif problem := _problem(key, node, folder_name):
            result.errors.append(file.error(key_node, *problem))
    return result


def _read_each_key(block: str, source: str) -> tuple[YamlFile, dict[str, tuple[Node, Node]]]:
    """Read each top-level key by itself. A value that is not valid YAML is taken as text."""
    found: dict[str, tuple[Node, Node]] = {}
    for entry in islice(_ENTRY.finditer(block), _MAX_KEYS):
        lines_before = "\n" * block.count("\n", 0, entry.start())
        for text in (entry[0].expandtabs(2), f"{entry[1]}: {json.dumps(entry[2].strip())}"):
            with suppress(InputError):
                file = YamlFile(source, lines_before + text)
                found |= file.pairs(next(iter(file.documents), None), "the front matter")
                break
    return YamlFile(source, ""), found


def _problem(key: str, node: Node, folder_name: str | None) -> tuple[str, str] | None:
    """Return a message and a hint if the value of `key` breaks the specification."""
    if key == "metadata":
        if isinstance(node, MappingNode) and all(isinstance(value, ScalarNode) for _, value in node.value):
            return None
        return "metadata must map text to text", "write indented `key: value` lines"
    if not isinstance(node, ScalarNode) or is_null(node) or not node.value.strip():
        form = "the tools on one line, with spaces between" if key == "allowed-tools" else "it as text"
        return f"{key} must be text, not {describe(node)}", f"write {form}"
    text, limit = node.value, _MAX_LENGTHS[key]
    if limit and len(text) > limit:
        return f"{key} has {len(text):,} characters, and may have {limit:,}", "shorten it"
    if key == "name" and not (text == text.lower() and all(part.isalnum() for part in text.split("-"))):
        message = f"the name {describe(node)} is not lower-case letters and digits with single hyphens"
        return message, "write it like pdf-tools"
    if key == "name" and folder_name not in (None, text):
        return f"the name {describe(node)} is not its folder's, {folder_name!r}", "rename one of them"
    return None
