"""Checks a recording against a public key, and names what happened to it."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fencekernel.evidence.chain import Head, parse_object
from fencekernel.evidence.keys import PublicKey, SigningKey
from fencekernel.evidence.layout import Line, is_being_written, marker_of, read_lines, signature_of
from fencekernel.evidence.writer import statement
from fencekernel.model.clock import rfc3339
from fencekernel.model.errors import FencekernelError, InputError, unreadable
from fencekernel.system.files import replace_file
from fencekernel.text.display import plural

VerifyStatus = Literal["intact", "recording", "crashed", "unsigned", "cut", "reordered", "edited"]
# From the best to the worst.
STATUSES: tuple[VerifyStatus, ...] = (
    "intact",
    "recording",
    "crashed",
    "unsigned",
    "cut",
    "reordered",
    "edited",
)
# By session, chain and part.
JournalHeads = dict[str, dict[str, dict[int, list[Head]]]]


class Claim(NamedTuple):
    """A head that something outside a part says the part has."""

    head: Head
    witness: str


@dataclass
class VerifyResult:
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
    """Its arguments are a status, a message and a line."""


def _read_statement(path: Path, kind: str, key: PublicKey | None) -> dict[str, Any]:
    """Return a statement that the key signed; with no key, any."""
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        text = file.read(4096) or b""
        said = parse_object(text)
        if said.get("type") == kind and (key is None or key.has_signed(text)):
            return said
    return {}


def _claim(said: Any, witness: str) -> list[Claim]:
    is_head = isinstance(said, dict) and type(said.get("seq")) is int
    return [Claim(Head(said["seq"], str(said.get("head"))), witness)] if is_head else []


def check_link(line: Line, head: Head, rest: Iterator[Line]) -> tuple[VerifyStatus, str, int] | None:
    """Say what is wrong, if `line` is not the record that follows `head`."""
    if not line.record:
        return "edited", "this record does not agree with its hash", line.number
    seq, wanted = line.record["seq"], head.seq + 1
    if seq < wanted:
        return "reordered", f"record {seq} comes a second time", line.number
    if seq > wanted:
        moved = next((each for each in rest if each.record.get("seq") == wanted), None)
        if moved:
            return "reordered", f"record {wanted} belongs here, and is at line {moved.number}", line.number
        return "cut", f"{plural(seq - wanted, 'record')} before this one removed", line.number
    if line.record.get("prev") != head.hash:
        return (
            "edited",
            "this record was rewritten: the next does not follow from it",
            max(line.number - 1, 1),
        )
    return None


class _Check:
    def __init__(self, part: Path, key: PublicKey | None, claims: list[Claim]) -> None:
        self.verdict, self._key = VerifyResult(part), key
        # The marker is read first, since a part that is still being written only grows.
        self._is_live = is_being_written(part)
        self._marker = _read_statement(marker_of(part), "open", key)
        self._signature = _read_statement(signature_of(part), "signature", key) if key else {}
        self._claims = (
            claims
            + _claim(self._marker, marker_of(part).name)
            + _claim(self._signature, signature_of(part).name)
        )
        self._signed, self._other_key = -1, None
        self._ending: Line | None = None

    def run(self) -> VerifyResult:
        try:
            self._walk()
            self._conclude()
        except _Altered as problem:
            self.verdict.status, self.verdict.message, self.verdict.line = problem.args
        return self.verdict

    def _walk(self) -> None:
        verdict, lines = self.verdict, read_lines(self.verdict.part)
        claimed: dict[int, list[Claim]] = {}
        for claim in self._claims:
            claimed.setdefault(claim.head.seq, []).append(claim)
        for line in lines:
            if self._ending:
                raise _Altered("edited", "this was added after the last seal", line.number)
            if line.is_torn:
                break
            if problem := check_link(line, verdict.head, lines):
                raise _Altered(*problem)
            verdict.head, verdict.header = line.head, verdict.header or line.record
            for claim in claimed.get(line.head.seq, ()):
                if claim.head != line.head:
                    message = (
                        f"the chain was rewritten at or before this line: {claim.witness} has another head"
                    )
                    raise _Altered("edited", message, line.number)
            if line.record.get("type") == "seal":
                self._seal(line)
        for claim in self._claims:
            if claim.head.seq > max(verdict.head.seq, 0):
                missing = plural(claim.head.seq - verdict.head.seq, "more record")
                raise _Altered(
                    "cut", f"it ends here, but {claim.witness} knows of {missing}", verdict.head.seq + 1
                )

    def _seal(self, line: Line) -> None:
        if line.record.get("ending"):
            self._ending = line
        if self._key is None or "key" not in line.record:
            return
        if line.record["key"] != self._key.fingerprint:
            self._other_key = line.record["key"]
        elif self._key.has_signed(line.text):
            self._signed = line.head.seq
        else:
            message = (
                f"the chain was rewritten after line {self._signed + 1}: this seal's signature does not fit"
            )
            raise _Altered("edited", message, line.number)

    def _conclude(self) -> None:
        verdict, signature = self.verdict, self._signature
        signed = max(self._signed, signature.get("seq", -1))
        uncovered = verdict.head.seq - signed if self._key else 0
        is_open = bool(self._marker or signature.get("unfinished"))
        if self._key and ((self._ending and uncovered) or (signed < 0 and not self._marker)):
            whose = f"its seals are by the key {self._other_key}" if self._other_key else "nothing signs it"
            part = f" after line {signed + 1}" if signed >= 0 else ""
            raise _Altered("unsigned", f"{whose}{part}, so anyone could have written it", None)
        if not self._ending and not is_open:
            raise _Altered(
                "cut", "it has no last seal, and the recorder left no sign of a crash", verdict.head.seq + 1
            )
        verdict.message = (
            f"{plural(verdict.head.seq + 1, 'record')} of session {verdict.header.get('session')}"
        )
        if not self._ending:
            verdict.status = "recording" if self._is_live else "crashed"
            verdict.message += (
                " so far" if self._is_live else ", and then the recorder stopped without warning"
            )
            verdict.message += f"; the last {uncovered:,} are under no signature" if uncovered else ""
        if signed > self._signed:
            verdict.message += f"; signed only afterwards, at {signature.get('time')}"


def verify(
    parts: list[Path], key: PublicKey | None, journal: JournalHeads | None = None
) -> list[VerifyResult]:
    """Check one session's parts. With no key, only the chain is checked."""
    verdicts: list[VerifyResult] = []
    claims: dict[int, list[Claim]] = {}
    header = next((line.record for line in read_lines(parts[0])), {})
    session, chain = header.get("session"), str(header.get("chain", ""))
    chains = (journal or {}).get(str(session), {})
    for number, heads in chains.get(chain, {}).items():
        claims[number] = [Claim(head, "the journal") for head in heads]
    # From the last, since each names the head of the one before.
    for part in reversed(parts):
        first = next(read_lines(part), None)
        own = first.record.get("part") if first else None
        verdict = _Check(part, key, claims.pop(own, []) if type(own) is int else []).run()
        verdicts.insert(0, verdict)
        previous = verdict.header.get("previous")
        if isinstance(previous, dict) and type(previous.get("part")) is int:
            claims.setdefault(previous["part"], []).extend(_claim(previous, part.name))
        if not verdict.is_altered and verdict.header and verdict.header.get("session") != session and session:
            verdict.status, verdict.message, verdict.line = "edited", "this part is of another session", 1
    # A part that was emptied, or lost its first line, has been reported as such.
    present = {each.part.stem.lstrip("0") for each in verdicts if each.is_altered}
    for number, left in claims.items():
        if left and str(number) not in present:
            message = f"part {number} is missing, though {left[0].witness} knows of it"
            verdicts.append(VerifyResult(parts[0].parent, "cut", message))
    folder = parts[0].parent
    if chains and chain not in chains:
        verdicts.append(
            VerifyResult(folder, "edited", "the journal knows only of other recordings of this session")
        )
    if session and folder.name != session and folder.name in (journal or {}):
        verdicts.append(
            VerifyResult(
                folder, "edited", f"the journal knows of this session, but the files are {session}'s"
            )
        )
    return verdicts


def verify_all(
    recordings: list[list[Path]], key: PublicKey, journal: JournalHeads | None
) -> list[VerifyResult]:
    verdicts: list[VerifyResult] = []
    places: dict[str, Path] = {}
    for parts in recordings:
        verdicts += (found := verify(parts, key, journal))
        folder, header = parts[0].parent, found[0].header
        if (
            header
            and (first := places.setdefault(f"{header.get('session')} {header.get('chain')}", folder))
            != folder
        ):
            verdicts.append(VerifyResult(folder, "edited", f"this and {first} hold the same recording"))
    return verdicts


def absent_sessions(name: str, results: list[VerifyResult], journal: JournalHeads) -> list[str]:
    """Return the sessions that the journal knows and that are missing, if `name` is a folder of sessions."""
    if not os.path.isdir(name) or any(Path(name) in (result.part, result.part.parent) for result in results):
        return []
    return sorted(journal.keys() - {str(result.header.get("session")) for result in results})


def read_journal(path: str) -> JournalHeads:
    """Read the seals out of `journalctl -o json`."""
    heads: JournalHeads = {}
    try:
        with open(0 if path == "-" else path, "rb") as file:
            for text in iter(lambda: file.readline(1 << 20), b""):
                entry = parse_object(text) if b"FENCEKERNEL_HEAD" in text else {}
                with suppress(KeyError, ValueError, TypeError):
                    session, part, seq, head = (
                        entry[f"FENCEKERNEL_{name}"] for name in ("SESSION", "PART", "SEQ", "HEAD")
                    )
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
    verdicts = verify(parts, None)
    # What was rewritten under this key's own seals must not get a fresh signature.
    for verdict in (*verdicts, *verify(parts, key.public)):
        if verdict.is_altered or verdict.status == "recording":
            hint = "only a whole, finished recording is signed; `fencekernel evidence verify` says more"
            raise FencekernelError(
                f"{verdict.status}: {verdict.message}", source=verdict.part, line=verdict.line, hint=hint
            )
    for verdict in verdicts:
        said = statement(
            "signature", verdict.head, key, unfinished=verdict.status == "crashed", time=rfc3339(time.time())
        )
        replace_file(signature_of(verdict.part), said.decode() + "\n", 0o666)
