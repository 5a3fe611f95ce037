"""Chooses the manifest of a run that names none, and refuses one that its user has quarantined."""

import os
import shlex
from dataclasses import replace

from fencekernel.model.errors import InputError, Warn
from fencekernel.model.paths import CONFIG_FOLDER, home_containing, is_within
from fencekernel.policy.apparmor import slug
from fencekernel.policy.decisions import Decisions, project_manifest
from fencekernel.policy.extends import with_bases
from fencekernel.policy.manifest import Entry, Manifest, parse_manifest, read_manifest
from fencekernel.system import data
from fencekernel.system.yamlfile import read_text


def default_file() -> str:
    return os.fspath(data.folder("profiles") / "default.yaml")


def decision_path(source: str, workspace: str) -> str:
    """Return the path under which decisions about a manifest are kept. The default stands for a project's."""
    return project_manifest(workspace) if source == default_file() else os.path.realpath(source)


def refuse_wide_workspace(workspace: str, home: str) -> None:
    is_a_home = is_within(os.path.realpath(home), workspace) or workspace in ("/home", "/root")
    if is_a_home or home_containing(workspace) == workspace:
        hint = "change to a project's folder; or, if you mean it, name this one with --workspace"
        raise InputError("is too wide to be the workspace by default", source=workspace, hint=hint)


def refuse_quarantined(manifest: Manifest, workspace: str, decisions: Decisions) -> None:
    if found := decisions.quarantine_of(decision_path(manifest.source, workspace), manifest.digest):
        command = f"fencekernel accept {shlex.quote(found)}"
        hint = f"you stopped a run of it, or of its project. Read it, then run: {command}"
        raise InputError("is quarantined", source=manifest.source, hint=hint)


def choose_manifest(workspace: str, home: str, decisions: Decisions, warn: Warn) -> Manifest:
    """Return the project's manifest if it is accepted, else the user's, else the default; with its bases."""
    if os.path.isfile(path := project_manifest(workspace)):
        try:
            manifest = with_bases(read_manifest(path), home)
        except InputError as error:
            # Other tools use this name too. But one that was accepted is ours, and now has a mistake.
            if os.path.realpath(path) in decisions.accepted:
                raise
            warn(f"the project's manifest is not used: {error}")
        else:
            refuse_quarantined(manifest, workspace, decisions)
            accepted = decisions.accepted.get(os.path.realpath(path))
            if accepted == manifest.digest:
                return manifest
            why = "it has changed since you accepted it" if accepted else "you have not accepted it"
            warn(f"{path} is not used, because {why}. Read it, then run: fencekernel accept")
    default = parse_manifest(read_text(default_file()), default_file())
    name = [default["name"][0]._replace(text=slug(os.path.basename(workspace)))]
    default = replace(default, entries=default.entries | {"name": name})
    if os.path.lexists(path := f"{home}/{CONFIG_FOLDER}/manifest.yaml"):
        own = parse_manifest(read_text(path), path, is_base=True)
        # One without a name was written as a base for others.
        return with_bases(own if own["name"] else default.with_entries([("extends", _USERS_BASE)]), home)
    return default


_USERS_BASE = Entry("user", 1, "extends")
