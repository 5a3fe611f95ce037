"""Stores a run's recording from a process of its own, the only one that reads the signing key.

Under sudo, that process stays root. It is given finished records, which it chains, signs and writes.
"""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fencekernel.evidence.baselines import capabilities_in
from fencekernel.evidence.chain import Head
from fencekernel.evidence.keys import read_signing_key
from fencekernel.evidence.recorder import UNLIMITED, Recorder, Seal, prepare_folder
from fencekernel.evidence.recording import Recording
from fencekernel.evidence.writer import Part, RecordingFolder
from fencekernel.model.capabilities import CapabilitySet
from fencekernel.model.errors import FencekernelError, error_members
from fencekernel.model.json_values import JsonObject
from fencekernel.model.report import SessionSummary
from fencekernel.system import systemd
from fencekernel.system.children import start_child
from fencekernel.system.requests import Client, Server, connected_pair
from fencekernel.system.root_client import checked

_SOURCE = "run"


class _Signer:
    def __init__(self, folder: str, key: str | None) -> None:
        self._folder, self.key = folder, read_signing_key(key) if key else None
        prepare_folder(folder)
        self._parts: dict[str, tuple[Part, JsonObject]] = {}

    def begin(self, session: str) -> JsonObject:
        folder = RecordingFolder(self._folder, session)
        header = folder.next_header(_SOURCE)
        self._parts[session] = folder.begin_part(header, self.key), header
        return header

    def append(self, session: str, records: list[str]) -> tuple[int, Head]:
        part = self._parts[session][0]
        if any("\n" in members for members in records):
            raise ValueError("a record has a line break")
        for members in records:
            part.add(members)
        part.flush()
        return part.size, part.head

    def seal(self, session: str, ending: str | None) -> Head:
        part, header = self._parts[session]
        part.seal(ending)
        # The seal is stored already, and a host need not have a journal.
        with suppress(OSError):
            systemd.send_to_journal(Seal(session, header["chain"], part.number, part.sealed).journal_entry())
        return part.sealed

    def close(self, session: str) -> None:
        self._parts.pop(session)[0].close()


def _serve(server: Server, folder: str, key: str | None, scope: CapabilitySet | None) -> int:
    try:
        signer = _Signer(folder, key)
    except FencekernelError as error:
        server.send_json({"type": "error", **error_members(error)})
        return 1
    baseline = scope and scope.baseline_among(capabilities_in(Path(folder)))
    server.send_json(
        {"key_owner": signer.key and signer.key.owner, "baseline": baseline and baseline.to_dict()}
    )
    handlers = {name: getattr(signer, name) for name in ("begin", "append", "seal", "close")}
    with suppress(EOFError, ConnectionError):
        while True:
            server.answer(handlers, *server.next_request())
    return 0


class _RemotePart:
    def __init__(self, signer: Client, session: str, number: int) -> None:
        self._signer, self._session, self.number = signer, session, number
        self.size, self.head, self.sealed = 0, Head(), Head()
        self._pending: list[str] = []

    def add(self, members: str) -> None:
        self._pending.append(members)

    def flush(self) -> None:
        records, self._pending = self._pending, []
        self.size, self.head = self._signer.call("append", self._session, records)

    def seal(self, ending: str | None = None) -> None:
        self.head = self.sealed = self._signer.call("seal", self._session, ending)

    def close(self) -> None:
        with suppress(OSError):
            self._signer.call("close", self._session)


class _RemoteFolder(RecordingFolder):
    def __init__(self, signer: Client, root: str, session: str) -> None:
        super().__init__(root, session)
        self._signer = signer

    def numbers(self) -> list[int]:
        return []

    def begin_part(self, header: JsonObject, key: object) -> Part:
        header |= self._signer.call("begin", self.session)
        return _RemotePart(self._signer, self.session, header["part"])


class RunRecorder(Recorder):
    """Records through the signing process, so the process that uses it needs neither root nor the key."""

    def __init__(
        self,
        folder: str,
        key: str | None,
        notify: Callable[[object], None],
        become: Callable[[], None] = lambda: None,
        scope: CapabilitySet | None = None,
    ) -> None:
        """`become` is called first in that process, to give up root for a folder that a user has named.

        It then sends what earlier sessions with the manifest, workspace and home of `scope` used.
        """
        server, self.signer = connected_pair()

        def serve() -> int:
            become()
            return _serve(server, folder, key, scope)

        self._pid = start_child(serve, [server.fileno()])
        server.close()
        # A run removes none of the recordings that it finds.
        super().__init__(folder, None, UNLIMITED, notify, source=_SOURCE)

    def _prepare(self) -> None:
        greeting = checked(self.signer.receive_json())
        self._key_owner, self._baseline = greeting["key_owner"], greeting["baseline"]

    def stored_capabilities(self) -> list[CapabilitySet]:
        return [CapabilitySet.from_dict(self._baseline)] if self._baseline else []

    def _prune(self) -> None:
        return

    def _note_growth(self, recording: Recording, before: int) -> None:
        """This process cannot write the index. Whoever reads the folder next brings it up to date."""

    def _folder_of(self, summary: SessionSummary) -> RecordingFolder:
        return _RemoteFolder(self.signer, os.fspath(self.folder), summary.session.id)

    def close(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
