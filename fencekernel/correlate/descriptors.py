"""Completes the names that a process gives relative to an open directory. Audit logs only the descriptor.

No close or dup is logged. `grep -r`, `find`, `du` and `rm -r` walk a tree with gnulib's fts, which opens a
directory, copies the descriptor, and opens the entries through the copy.
"""

import re

from fencekernel.model.attribution import OpenDirectories
from fencekernel.model.event import Event
from fencekernel.model.paths import is_within, normalise
from fencekernel.telemetry.audit.operands import O_CLOEXEC, device_and_inode

_THROUGH_DESCRIPTOR = re.compile(r"/(?:proc/(?:self|thread-self)|dev)/fd/(\d{1,6})(/.*)?", re.DOTALL)
_MAX_DIRECTORIES = 256
# fts keeps the current directory and four above it open, and reuses the descriptors of higher ones.
_OPEN_LEVELS = 5


def inherited(parent: OpenDirectories) -> OpenDirectories:
    return OpenDirectories(dict(parent.opens), None, parent.copies)


def resolve_paths(event: Event, known: OpenDirectories) -> None:
    """Complete the event's names, and note the directory that it opens."""
    if known.opens or known.unused:
        if event.path is not None and (path := _complete(event, event.path, event.dirfd, known)):
            event.path, event.path_resolved = path, True
        if event.target is not None and (path := _complete(event, event.target, event.target_dirfd, known)):
            event.target, event.target_resolved = path, True
    if event.kind == "exec" and event.outcome == "ok":
        kept = {number: opened for number, opened in known.opens.items() if not opened.flags & O_CLOEXEC}
        known.opens = {number: opened for number, opened in kept.items() if number not in known.copies}
        known.unused, known.copies = None, frozenset()
    elif event.kind == "open" and event.result is not None and event.result >= 0:
        may_be_directory = event.directory or event.access is None
        if event.result in known.copies:
            known.copies -= {event.result}
        if may_be_directory and event.path_resolved and len(known.opens) < _MAX_DIRECTORIES:
            known.opens[event.result] = known.unused = event
        else:
            known.opens.pop(event.result, None)
            if may_be_directory:
                known.unused = None


def _complete(event: Event, name: str, descriptor: int | None, known: OpenDirectories) -> str | None:
    rest = f"/{name}"
    if "/fd/" in name and (through := _THROUGH_DESCRIPTOR.fullmatch(name)):
        descriptor, rest = int(through[1]), through[2] or ""
    if descriptor is None:
        return None
    directory, unused = known.opens.get(descriptor), known.unused
    is_stale = directory is not None and not _may_hold(directory, event)
    if (
        unused
        and unused is not directory
        and _may_hold(unused, event)
        and (directory is None or is_stale or (known.copies and not _is_still_open(directory, unused)))
    ):
        directory, is_stale = unused, False
        # fts closes the original once it has read the entries.
        if unused.result is not None and known.opens.get(unused.result) is unused:
            del known.opens[unused.result]
        if len(known.opens) < _MAX_DIRECTORIES:
            known.opens[descriptor], known.copies = unused, known.copies | {descriptor}
    if directory is None or is_stale:
        return None
    known.unused = None
    event.path_inferred = True
    event.path_unsure |= directory.path_unsure or descriptor in known.copies
    return normalise(f"{directory.path}{rest}")


def _is_still_open(directory: Event, latest: Event) -> bool:
    """Return whether a walk that has just opened `latest` would still hold `directory` open."""
    above, below = str(directory.path), str(latest.path)
    return above != below and is_within(below, above) and below.count("/") - above.count("/") <= _OPEN_LEVELS


def _may_hold(directory: Event, event: Event) -> bool:
    """Return false if the event's file is on another device. A directory may be a mount point."""
    if event.directory and directory.actor.pid == event.actor.pid:
        return True
    ours, theirs = device_and_inode(event), device_and_inode(directory)
    # An overlay file system gives its files the devices of their layers.
    return not (ours and theirs) or ours[0] == theirs[0] or _is_fresh(directory, event)


def _is_fresh(directory: Event, event: Event) -> bool:
    return directory.actor.pid == event.actor.pid and event.time - directory.time < 1
