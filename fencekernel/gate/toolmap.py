"""Reads and drafts tool maps, in SkillFence's format: what each tool does, and to which argument."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from fencekernel.model.json_values import mapping
from fencekernel.system.yamlfile import YamlFile, is_null, items_of
from fencekernel.text.display import printable, shorten

FORMAT_VERSION = 1
ACTIONS = {"fs_read": "read", "fs_write": "write", "process_exec": "exec", "network": "connect"}
_KINDS = (*ACTIONS, "secret", "none")
_POLICIES = ("gate", "allow", "block")
_PATH_ARGUMENT = r"(?i)path|file(?:name)?$|dir(?:ectory)?$|folder|^(?:source|destination|src|dst|dest)$"
_WRITE_VERBS = (
    "write edit create move delete remove rename patch commit add reset checkout init copy save mkdir"
)


class ToolAction(NamedTuple):
    """One thing that a tool does, and the arguments that name its target. An optional one ends in `?`."""

    kind: str
    arguments: list[str]


class ToolMap(NamedTuple):
    """The actions of each tool of one server."""

    source: str
    tools: dict[str, list[ToolAction]]
    # "gate", "block" or "allow".
    unmapped: str


def _tool_action(file: YamlFile, node: yaml.Node) -> ToolAction:
    found = file.mapping(node, ("kind", "resource_arg"), "a tool")
    if "kind" not in found:
        raise file.error(node, "this tool has no kind", f"add one of: {', '.join(_KINDS)}")
    kind, given = file.text(found["kind"], "kind", _KINDS), found.get("resource_arg")
    names = [] if given and is_null(given) else items_of(given)
    if (kind in ACTIONS and not names) or not all(isinstance(name, yaml.ScalarNode) for name in names):
        hint = "name the argument that holds the path, command or URL"
        raise file.error(node, f"a tool of kind {kind} needs a resource_arg", hint)
    return ToolAction(kind, [name.value for name in names])


def read_tool_map(path: str) -> ToolMap:
    file = YamlFile(path)
    if (root := file.root(FORMAT_VERSION, "tool maps")) is None:
        raise file.error(None, "is empty", "start from `mcp-proxy --draft-map`")
    found = file.mapping(root, ("schema", "unmapped_tool_policy", "tools"), "a tool map")
    tools = {
        name: [_tool_action(file, item) for item in items_of(node) or [node]]
        for name, (_, node) in file.pairs(found.get("tools"), "tools").items()
    }
    policy = found.get("unmapped_tool_policy")
    return ToolMap(path, tools, file.text(policy, "unmapped_tool_policy", _POLICIES) if policy else "gate")


def _guess(tool: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """Yield each kind of action, with the arguments whose names suggest it."""
    schema = mapping(tool.get("inputSchema"))
    names = [
        name
        for name, about in mapping(schema.get("properties")).items()
        if mapping(about).get("type") not in ("boolean", "integer", "number")
    ]
    paths = [name for name in names if re.search(_PATH_ARGUMENT, name) and "pattern" not in name.lower()]
    words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", tool["name"])}
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    paths = [name if name in required else f"{name}?" for name in paths]
    # A name that suggests writing outweighs the server's claim that the tool only reads.
    read_only_hint = mapping(tool.get("annotations")).get("readOnlyHint")
    changes = not words.isdisjoint(_WRITE_VERBS.split()) or read_only_hint is False
    yield "fs_write" if changes else "fs_read", paths
    yield "network", [name for name in names if re.search(r"(?i)ur[li]s?$", name)]
    yield "process_exec", [name for name in names if name.lower() in ("command", "cmd", "script")]


def draft_tool_map(tools: list[dict[str, Any]]) -> str:
    def quoted(name: str) -> str:
        is_plain = re.fullmatch(r"[A-Za-z][\w.-]*", name, re.ASCII) and yaml.safe_load(name) == name
        return name if is_plain else json.dumps(name)

    lines = ["# Drafted by `fencekernel mcp-proxy --draft-map`, from names alone. Check each line."]
    lines += ["schema: 1", "unmapped_tool_policy: block", "tools:"]
    for name, tool in {tool["name"]: tool for tool in tools}.items():
        uses = [
            f"{{kind: {kind}, resource_arg: {quoted(found[0]) if len(found) == 1 else json.dumps(found)}}}"
            for kind, found in _guess(tool)
            if found
        ]
        if uses:
            lines.append(f"  {quoted(name)}: {uses[0] if len(uses) == 1 else '[' + ', '.join(uses) + ']'}")
        else:
            about = printable(shorten(" ".join(str(tool.get("description", "")).split()), 90))
            lines.append(f"  # No path, URL or command was recognised: {about}")
            lines.append(f"  # {quoted(name)}: {{kind: none}}")
    return "".join(f"{line}\n" for line in lines)
