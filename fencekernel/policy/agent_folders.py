"""Follows an agent's folder to where a variable such as CLAUDE_CONFIG_DIR has moved it."""

import os
from collections.abc import Mapping

from fencekernel.agents.behaviour import known_agents
from fencekernel.model.errors import InputError
from fencekernel.model.paths import is_within
from fencekernel.policy.path_patterns import resolve_links


def moved_folders(variables: Mapping[str, str], workspace: str, home: str) -> dict[str, str]:
    """Map the usual start of each moved path, relative to the home, to its start now."""
    moved = {}
    for agent in known_agents().values():
        if not (named := agent.moved_folder(variables)):
            continue
        folder, link = resolve_links(os.path.join(workspace, named), lambda path: is_within(path, workspace))
        if link:
            message = f"{agent.folder_variable} leads through {link}, which is a link in the workspace"
            raise InputError(message, hint="name the folder itself")
        if is_within(home, folder) or is_within(workspace, folder):
            message = f"{agent.folder_variable} names {folder}, and the agent could write all of it"
            raise InputError(message, hint="give the agent a folder of its own")
        moved[f"{agent.folder}/"] = f"{folder}/"
        moved |= {name: f"{folder}/{name}" for name in agent.moves_with_folder}
    return moved


def folder_variables() -> list[str]:
    return [agent.folder_variable for agent in known_agents().values() if agent.folder_variable]
