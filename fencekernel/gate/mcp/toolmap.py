"""SkillFence's tool map: what each of a server's tools does, and which argument names the resource."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from fencekernel.model.errors import InputError
from fencekernel.system import yamlfile
from fencekernel.system.yamlfile import describe, did_you_mean, known_pairs, line_of
from fencekernel.text.masking import printable, shorten

FORMAT_VERSION = 1
ACTIONS = {"fs_read": "read", "fs_write": "write", "process_exec": "exec", "network": "connect"}
_KINDS = (*ACTIONS, "secret", "none")
_POLICIES = ("gate", "allow", "block")
_PATH_ARGUMENT = r"(?i)path|file(?:name)?$|dir(?:ectory)?$|folder|^(?:source|destination|src|dst|dest)$"
_CHANGING = "write edit create move delete remove rename patch commit add reset checkout init copy save mkdir"


class ToolAction(NamedTuple):
    kind: str
    arguments: list[str]


class ToolMap(NamedTuple):
    source: str
    tools: dict[str, list[ToolAction]]
    allows_unmapped: bool


def _choice(node: yaml.Node, choices: tuple[str, ...], key: str, path: str) -> str:
    if not isinstance(node, yaml.ScalarNode) or node.value not in choices:
        hint = did_you_mean(str(node.value), choices)
        raise InputError(f"{key} cannot be {describe(node)}", source=path, line=line_of(node), hint=hint)
    return str(node.value)


def _listed(node: yaml.Node | None) -> list[yaml.Node]:
    return (
        node.value
        if isinstance(node, yaml.SequenceNode)
        else []
        if node is None or yamlfile.is_null(node)
        else [node]
    )


def _use(node: yaml.Node, path: str) -> ToolAction:
    found = known_pairs(node, ("kind", "resource_arg"), path, "a tool")
    if "kind" not in found:
        raise InputError(
            "this tool has no kind", source=path, line=line_of(node), hint=f"add one of: {', '.join(_KINDS)}"
        )
    kind, names = _choice(found["kind"], _KINDS, "kind", path), _listed(found.get("resource_arg"))
    if (kind in ACTIONS and not names) or not all(isinstance(each, yaml.ScalarNode) for each in names):
        hint = "name the argument that holds the path, command or URL"
        raise InputError(
            f"a tool of kind {kind} needs a resource_arg", source=path, line=line_of(node), hint=hint
        )
    return ToolAction(kind, [each.value for each in names])


def read_tool_map(path: str) -> ToolMap:
    documents = yamlfile.compose(yamlfile.read_text(path), path)
    if len(documents) != 1:
        raise InputError(
            "must be one YAML document", source=path, line=1, hint="start from `mcp-proxy --draft-map`"
        )
    found = known_pairs(documents[0], ("schema", "unmapped_tool_policy", "tools"), path, "a tool map")
    if "schema" in found and found["schema"].value != str(FORMAT_VERSION):
        message = f"this fencekernel reads tool maps of schema {FORMAT_VERSION}"
        raise InputError(message, source=path, line=line_of(found["schema"]), hint="upgrade fencekernel")
    policy = found.get("unmapped_tool_policy")
    listed = yamlfile.pairs(found["tools"], path, "tools") if "tools" in found else {}
    tools = {
        name: [_use(each, path) for each in _listed(node) or [node]] for name, (_, node) in listed.items()
    }
    return ToolMap(
        path,
        tools,
        policy is not None and _choice(policy, _POLICIES, "unmapped_tool_policy", path) == "allow",
    )


def _guess(tool: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    schema, notes = (
        each if isinstance(each := tool.get(key), dict) else {} for key in ("inputSchema", "annotations")
    )
    properties = each if isinstance(each := schema.get("properties"), dict) else {}
    names = [
        name
        for name, about in properties.items()
        if not isinstance(about, dict) or about.get("type") not in ("boolean", "integer", "number")
    ]
    paths = [name for name in names if re.search(_PATH_ARGUMENT, name) and "pattern" not in name.lower()]
    words = {each.lower() for each in re.findall("[A-Z]?[a-z]+|[A-Z]+", tool["name"])}
    required = each if isinstance(each := schema.get("required"), list) else []
    paths = [name + "?" * (name not in required) for name in paths]
    # A server's word that a tool only reads is not taken against its name.
    changes = not words.isdisjoint(_CHANGING.split()) or notes.get("readOnlyHint") is False
    yield "fs_write" if changes else "fs_read", paths
    yield "network", [name for name in names if re.search(r"(?i)ur[li]s?$", name)]
    yield "process_exec", [name for name in names if name.lower() in ("command", "cmd", "script")]


def draft_tool_map(tools: list[dict[str, Any]]) -> str:
    def quoted(name: str) -> str:
        return (
            name
            if re.fullmatch(r"[A-Za-z][\w.-]*", name, re.ASCII) and yaml.safe_load(name) == name
            else json.dumps(name)
        )

    lines = [
        "# Drafted by `fencekernel mcp-proxy --draft-map`, from names alone. Check each line.",
        "schema: 1",
    ]
    lines += ["unmapped_tool_policy: block", "tools:"]
    for name, tool in {each["name"]: each for each in tools}.items():
        uses = [
            f"{{kind: {kind}, resource_arg: {quoted(found[0]) if len(found) == 1 else json.dumps(found)}}}"
            for kind, found in _guess(tool)
            if found
        ]
        if uses:
            lines.append(f"  {quoted(name)}: {uses[0] if len(uses) == 1 else '[' + ', '.join(uses) + ']'}")
        else:
            about = printable(shorten(" ".join(str(tool.get("description", "")).split()), 90))
            lines += [
                f"  # No path, URL or command was recognised: {about}",
                f"  # {quoted(name)}: {{kind: none}}",
            ]
    return "".join(f"{line}\n" for line in lines)
