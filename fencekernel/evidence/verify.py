"""Verifies recordings against a public key, says how one was altered, and signs finished ones."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from fencekernel.evidence.chain import Head, parse_object, record_in
from fencekernel.evidence.keys import PublicKey, SigningKey
from fencekernel.evidence.layout import Line, is_being_written, marker_of, read_lines, signature_of
from fencekernel.evidence.writer import statement
from fencekernel.model.clock import rfc3339
from fencekernel.model.errors import FencekernelError, InputError, unreadable
from fencekernel.system.files import open_named, open_stored, replace_file
from fencekernel.text.display import plural

# From the best to the worst.
VerifyStatus = Literal["intact", "recording", "crashed", "unsigned", "cut", "reordered", "edited"]
STATUSES: tuple[VerifyStatus, ...] = get_args(VerifyStatus)
# By session, chain and part.
JournalHeads = dict[str, dict[str, dict[int, list[Head]]]]


class Claim(NamedTuple):
    """A head that a part must contain, according to its marker, signature, next part or the journal."""

    head: Head
    witness: str


@dataclass
class VerifyResult:
    """The outcome of verifying one part."""

    part: Path
    status: VerifyStatus = "intact"
    message: str = ""
    line: int | None = None
    header: dict[str, Any] = field(default_factory=dict)
    head: Head = field(default_factory=Head)

    @property
    def is_altered(self) -> bool:
        return STATUSES.index(self.status) >= STATUSES.index("cut")


class _Altered(Exception):
    """Ends the check of a part. Its arguments are a status, a message and a line number."""


def _read_statement(path: Path, kind: str, key: PublicKey | None) -> dict[str, Any]:
    """Return a statement that the key signed; with no key, any."""
    with suppress(OSError), open(path, "rb", opener=open_stored) as file:
        text = file.read(4096) or b""
        members = parse_object(text)
        if members.get("type") == kind and (key is None or key.has_signed(text)):
            return members
    return {}


def _claim(members: Any, witness: str) -> list[Claim]:
    is_head = isinstance(members, dict) and type(members.get("seq")) is int
    return [Claim(Head(members["seq"], str(members.get("head"))), witness)] if is_head else []


def check_link(line: Line, head: Head, rest: Iterator[Line]) -> tuple[VerifyStatus, str, int] | None:
    """Say what is wrong, if `line` is not the record that follows `head`."""
    if not line.record and line.text.endswith(b"\r\n") and record_in(line.text[:-2] + b"\n"):
        return "edited", "this line's end was changed to CRLF; use an exact copy, or dos2unix", line.number
    if not line.record:
        return "edited", "this record does not match its hash", line.number
    seq, wanted = line.record["seq"], head.seq + 1
    if seq < wanted:
        return "reordered", f"record {seq} comes a second time", line.number
    if seq > wanted:
        moved = next((later for later in rest if later.record.get("seq") == wanted), None)
        if moved:
            return "reordered", f"record {wanted} belongs here, and is at line {moved.number}", line.number
        return "cut", f"{plural(seq - wanted, 'record')} before this one removed", line.number
    if line.record.get("prev") != head.hash:
        return "edited", "this record was rewritten: the next does not link to it", max(line.number - 1, 1)
    return None


class _PartCheck:
    def __init__(self, part: Path, key: PublicKey | None, claims: list[Claim]) -> None:
        self.result, self._key = VerifyResult(part), key
        # The marker is read first, since a part that is still being written only grows.
        self._is_live = is_being_written(part)
        self._marker = _read_statement(marker_of(part), "open", key)
        self._signature = _read_statement(signature_of(part), "signature", key) if key else {}
        self._claims = claims + _claim(self._marker, marker_of(part).name)
        self._claims += _claim(self._signature, signature_of(part).name)
        self._signed, self._other_key = -1, None
        self._ending: Line | None = None

    def run(self) -> VerifyResult:
        try:
            self._check_chain()
            self._check_ending()
        except _Altered as problem:
            self.result.status, self.result.message, self.result.line = problem.args
        return self.result

    def _check_chain(self) -> None:
        result, lines = self.result, read_lines(self.result.part)
        claimed: dict[int, list[Claim]] = {}
        for claim in self._claims:
            claimed.setdefault(claim.head.seq, []).append(claim)
        for line in lines:
            if self._ending:
                raise _Altered("edited", "this was added after the last seal", line.number)
            if line.is_torn:
                break
            if problem := check_link(line, result.head, lines):
                raise _Altered(*problem)
            result.head, result.header = line.head, result.header or line.record
            for claim in claimed.get(line.head.seq, ()):
                if claim.head != line.head:
                    message = f"the chain was rewritten here or earlier: {claim.witness} has another hash"
                    raise _Altered("edited", message, line.number)
            if line.record.get("type") == "seal":
                self._check_seal(line)
        for claim in self._claims:
            if claim.head.seq > max(result.head.seq, 0):
                missing = plural(claim.head.seq - result.head.seq, "more record")
                message = f"it ends here, but {claim.witness} shows {missing}"
                raise _Altered("cut", message, result.head.seq + 1)

    def _check_seal(self, line: Line) -> None:
        if line.record.get("ending"):
            self._ending = line
        if self._key is None or "key" not in line.record:
            return
        if line.record["key"] != self._key.fingerprint:
            self._other_key = line.record["key"]
        elif self._key.has_signed(line.text):
            self._signed = line.head.seq
        else:
            message = f"the chain was rewritten after line {self._signed + 1}: this seal's signature is wrong"
            raise _Altered("edited", message, line.number)

    def _check_ending(self) -> None:
        result, signature = self.result, self._signature
        signed = max(self._signed, signature.get("seq", -1))
        uncovered = result.head.seq - signed if self._key else 0
        is_open = bool(self._marker or signature.get("unfinished"))
        if self._key and ((self._ending and uncovered) or (signed < 0 and not self._marker)):
            whose = f"its seals are by the key {self._other_key}" if self._other_key else "it is unsigned"
            part = f" after line {signed + 1}" if signed >= 0 else ""
            raise _Altered("unsigned", f"{whose}{part}, so anyone could have written it", None)
        if not self._ending and not is_open:
            raise _Altered("cut", "it has no last seal, and no sign of a recorder crash", result.head.seq + 1)
        result.message = f"{plural(result.head.seq + 1, 'record')} of session {result.header.get('session')}"
        if not self._ending:
            result.status = "recording" if self._is_live else "crashed"
            result.message += " so far" if self._is_live else ", and then the recorder stopped unexpectedly"
            result.message += f"; the last {uncovered:,} are unsigned" if uncovered else ""
        if signed > self._signed:
            result.message += f"; signed only afterwards, at {signature.get('time')}"


def verify(
    parts: list[Path], key: PublicKey | None, journal: JournalHeads | None = None
) -> list[VerifyResult]:
    """Check one session's parts. With no key, only the chain is checked."""
    results: list[VerifyResult] = []
    claims: dict[int, list[Claim]] = {}
    header = next((line.record for line in read_lines(parts[0])), {})
    session, chain = header.get("session"), str(header.get("chain", ""))
    chains = (journal or {}).get(str(session), {})
    for number, heads in chains.get(chain, {}).items():
        claims[number] = [Claim(head, "the journal") for head in heads]
    # Backwards, since each part names the head of the one before.
    for part in reversed(parts):
        first = next(read_lines(part), None)
        own = first.record.get("part") if first else None
        result = _PartCheck(part, key, claims.pop(own, []) if type(own) is int else []).run()
        results.insert(0, result)
        previous = result.header.get("previous")
        if isinstance(previous, dict) and type(previous.get("part")) is int:
            claims.setdefault(previous["part"], []).extend(_claim(previous, part.name))
        if not result.is_altered and result.header and result.header.get("session") != session and session:
            result.status, result.message, result.line = "edited", "this part is of another session", 1
    folder = parts[0].parent
    # A part that was emptied, or lost its first line, has been reported as such.
    present = {result.part.stem.lstrip("0") for result in results if result.is_altered}
    for number, left in claims.items():
        if left and str(number) not in present:
            message = f"part {number} is missing, though {left[0].witness} refers to it"
            results.append(VerifyResult(folder, "cut", message))
    if chains and chain not in chains:
        results.append(VerifyResult(folder, "edited", "the journal has only other chains of this session"))
    if session and folder.name != session and folder.name in (journal or {}):
        message = f"the journal has this session, but the files are {session}'s"
        results.append(VerifyResult(folder, "edited", message))
    return results


def verify_all(
    recordings: list[list[Path]], key: PublicKey, journal: JournalHeads | None
) -> list[VerifyResult]:
    results: list[VerifyResult] = []
    folders: dict[str, Path] = {}
    for parts in recordings:
        found = verify(parts, key, journal)
        results += found
        folder, header = parts[0].parent, found[0].header
        identity = f"{header.get('session')} {header.get('chain')}"
        if header and (first := folders.setdefault(identity, folder)) != folder:
            results.append(VerifyResult(folder, "edited", f"this and {first} hold the same recording"))
    return results


def absent_sessions(name: str, results: list[VerifyResult], journal: JournalHeads) -> list[str]:
    """Return the sessions that the journal knows and that are missing, if `name` is a folder of sessions."""
    if not os.path.isdir(name) or any(Path(name) in (result.part, result.part.parent) for result in results):
        return []
    return sorted(journal.keys() - {str(result.header.get("session")) for result in results})


def read_journal(path: str) -> JournalHeads:
    """Read the seals out of `journalctl -o json`."""
    heads: JournalHeads = {}
    try:
        with open(0 if path == "-" else path, "rb", opener=open_named) as file:
            for text in iter(lambda: file.readline(1 << 20), b""):
                entry = parse_object(text) if b"FENCEKERNEL_HEAD" in text else {}
                with suppress(KeyError, ValueError, TypeError):
                    names = ("SESSION", "PART", "SEQ", "HEAD")
                    session, part, seq, head = (entry[f"FENCEKERNEL_{name}"] for name in names)
                    chains = heads.setdefault(session, {}).setdefault(entry.get("FENCEKERNEL_CHAIN", ""), {})
                    chains.setdefault(int(part), []).append(Head(int(seq), head))
    except OSError as error:
        raise unreadable(path, error) from None
    if not heads:
        hint = "make it with: journalctl -o json FENCEKERNEL_TYPE=seal"
        raise InputError("has none of the recorder's seals", source=path, hint=hint)
    return heads


def sign(parts: list[Path], key: SigningKey) -> None:
    """Sign each part's head as it is now, in a file beside it."""
    results = verify(parts, None)
    # What was rewritten under this key's own seals must not get a fresh signature.
    for result in (*results, *verify(parts, key.public)):
        if result.is_altered or result.status == "recording":
            message = f"{result.status}: {result.message}"
            hint = "only an intact, finished recording is signed; `fencekernel evidence verify` says more"
            raise FencekernelError(message, source=result.part, line=result.line, hint=hint)
    for result in results:
        is_unfinished = result.status == "crashed"
        line = statement("signature", result.head, key, unfinished=is_unfinished, time=rfc3339(time.time()))
        replace_file(signature_of(result.part), line.decode() + "\n", 0o666)
