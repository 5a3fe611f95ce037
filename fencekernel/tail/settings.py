"""Reads `tail`'s options from a YAML file, as the service does."""

import os
from typing import Any

import click
import yaml

from fencekernel.model.errors import InputError
from fencekernel.system import yamlfile
from fencekernel.system.yamlfile import describe, line_of

FORMAT_VERSION = 1
SERVICE_CONFIG = "/etc/fencekernel/config.yaml"
_PATHS = ("session", "manifest", "rules", "suppress", "state", "ocsf_file", "record", "key")
_KEYS = (*_PATHS, "source", "profile", "hold", "record_max_size", "record_max_age")


def read_config(path: str, command: click.Command) -> dict[str, Any]:
    """Each value is checked by the option of its name. A relative path starts at the file's folder."""
    documents = yamlfile.compose(yamlfile.read_text(path), path)
    if len(documents) > 1:
        raise InputError(
            "has a second document", source=path, line=line_of(documents[1]), hint="join the two"
        )
    nodes = yamlfile.known_pairs(documents[0], ("schema", *_KEYS), path, "the file") if documents else {}
    if (schema := nodes.pop("schema", None)) and schema.value != str(FORMAT_VERSION):
        message = f"this fencekernel reads settings of schema {FORMAT_VERSION}"
        raise InputError(
            message, source=path, line=line_of(schema), hint="correct it, or upgrade fencekernel"
        )
    options = {option.name: option for option in command.params}
    settings = {}
    for key, node in nodes.items():
        option = options[key]
        if not yamlfile.is_null(node):
            items = node.value if option.multiple and isinstance(node, yaml.SequenceNode) else [node]
            values = tuple(_value(key, item, option, path) for item in items)
            settings[key] = values if option.multiple else values[0]
    return settings


def _value(key: str, node: yaml.Node, option: click.Parameter, path: str) -> Any:
    if not isinstance(node, yaml.ScalarNode) or not node.value or "\0" in node.value:
        hint = f"write `{key}: [FIRST, SECOND]`" if option.multiple else f"write `{key}: VALUE`"
        raise InputError(f"{key} cannot be {describe(node)}", source=path, line=line_of(node), hint=hint)
    if key in _PATHS:
        return os.path.join(os.path.dirname(os.path.abspath(path)), os.path.expanduser(node.value))
    try:
        return option.type.convert(node.value, None, None)
    except click.BadParameter as error:
        hint = "`fencekernel tail --help` describes each setting"
        raise InputError(f"{key}: {error.message}", source=path, line=line_of(node), hint=hint) from None
