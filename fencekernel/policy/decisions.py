"""Stores what a user has decided about manifests: which they accept, and which they have quarantined."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager

from fencekernel.model.errors import unreadable
from fencekernel.model.paths import CONFIG_FOLDER
from fencekernel.system.files import edit_file, open_stored, stored_json, writing

FORMAT_VERSION = 1
_MAX_BYTES = 16 << 20


class Decisions:
    """One user's decisions, each under a manifest's real path. Use it with that user's rights."""

    def __init__(self, home: str) -> None:
        self.path = f"{home}/{CONFIG_FOLDER}/decisions.json"
        # These two map to the manifest's digest.
        self.accepted: dict[str, str] = {}
        self.quarantined: dict[str, str] = {}
        # The requests, each as its action and its target, that `approve` no longer shows.
        self.never: dict[str, list[list[str]]] = {}
        try:
            with open(self.path, "rb", opener=open_stored) as file:
                data = file.read(_MAX_BYTES)
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            raise unreadable(self.path, error) from None
        hint = "correct it; or remove it, and accept your manifests again"
        with stored_json(self.path, data, FORMAT_VERSION, "a file of decisions", hint) as members:
            self.accepted, self.quarantined = dict(members["accepted"]), dict(members["quarantined"])
            self.never = {path: list(listed) for path, listed in dict(members["never"]).items()}

    def quarantine_of(self, path: str, digest: str) -> str | None:
        """Return the quarantined path that a manifest has, or that had its content."""
        found = (other for other, kept in self.quarantined.items() if other == path or kept == digest)
        return next(found, None)


@contextmanager
def changing_decisions(home: str) -> Iterator[Decisions]:
    decisions = Decisions(home)
    yield decisions
    members = {name: getattr(decisions, name) for name in ("accepted", "quarantined", "never")}
    with writing(decisions.path):
        edit_file(decisions.path, json.dumps({"schema": FORMAT_VERSION} | members, indent=2) + "\n")


def project_manifest(workspace: str) -> str:
    return os.path.join(os.path.realpath(workspace), "manifest.yaml")
