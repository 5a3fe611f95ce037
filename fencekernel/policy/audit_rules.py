"""Renders the audit rules that attribution needs."""

import os
from functools import cache
from typing import Any

from fencekernel.model.errors import InputError
from fencekernel.model.labels import NARROW_MARK
from fencekernel.model.paths import is_within
from fencekernel.policy.model import Policy
from fencekernel.system import data
from fencekernel.system.files import MARKER
from fencekernel.system.users import find_user

# O_WRONLY, O_RDWR, O_CREAT and O_TRUNC, on every architecture in the table.
_CHANGING_FLAGS = 0x243


def key_for(profile: str) -> str:
    return f"fencekernel-{profile}"


@cache
def _table() -> Any:
    return data.load(data.folder("rules") / "audit.yaml")


def rule_lines(machine: str, conditions: list[str], key: str) -> list[str]:
    """Return a set of rules for each condition, such as `-F uid=1000`. An empty one means everybody."""
    table = _table()
    if machine not in table["machines"]:
        hint = f"pass --arch with one of: {', '.join(table['machines'])}"
        raise InputError(f"there are no audit rules for {machine}", hint=hint)
    lines: list[str] = []
    for condition in conditions:
        for width, abi in table["machines"][machine].items():
            # One name that the architecture lacks makes auditctl refuse the rule, and skip all later ones.
            missing = table["lacks"].get(abi, [])
            selections = [
                ",".join(name for name in names if name not in missing)
                for names in table["syscalls"].values()
            ]
            if abi in table["socketcall"]:
                selections.append("socketcall -F a0=3")
            ending = f"{condition} -k {key}".lstrip()
            lines += (f"-a always,exit -F arch={width} -S {selection} {ending}" for selection in selections)
    return lines


def routine_folders() -> list[str]:
    return list(_table()["routine_folders"])


def can_be_narrow(policy: Policy) -> bool:
    """Return false if a folder whose reads narrow rules leave out holds something that must be seen."""
    watched = [policy.workspace, policy.home, *(exemption.path for exemption in policy.exemptions)]
    return not any(map(overlaps_routine_folder, filter(None, watched)))


def overlaps_routine_folder(path: str) -> bool:
    return any(is_within(path, folder) or is_within(folder, path) for folder in routine_folders())


def _without(line: str, *syscalls: str) -> str:
    words = line.split()
    at = words.index("-S") + 1
    words[at] = ",".join(name for name in words[at].split(",") if name not in syscalls)
    return " ".join(words)


def _narrowed(lines: list[str], profile: str) -> list[str]:
    """Give the native `openat` rules of its own, which leave out routine reads. The first match decides."""
    start, _, _ = lines[0].partition(" -S ")
    kept = [_without(line, "openat", "exit_group") if line.startswith(start) else line for line in lines]
    ending = f"-F subj_role={profile} -k {key_for(profile)}"
    never = start.replace("always", "never")
    return [
        *kept,
        f"{start} -S exit_group {ending}{NARROW_MARK}",
        # `dir` tests where the file really is. But with O_CREAT, a link's own folder would match too.
        f"{start} -S openat -F a2&{_CHANGING_FLAGS:#x} {ending}",
        # A folder's open is kept, since later names are relative to it.
        *(
            f"{never} -S openat -F success=1 -F uid!=0 -F obj_uid=0 -F filetype=file -F dir={folder} {ending}"
            for folder in routine_folders()
            # The kernel refuses a rule on a folder that does not exist.
            if os.path.isdir(folder)
        ),
        f"{start} -S openat {ending}",
    ]


def run_rule_lines(machine: str, profile: str, *, is_narrow: bool, every_send: bool = False) -> list[str]:
    """Return the rules for one `run`: few, since loading each one slows the launch."""
    rules = [line.split() for line in profile_rule_lines(machine, profile, is_narrow=False)]
    # The launcher runs only native programs, and their architecture comes first.
    first = rules[0]
    names = ",".join(words[5] for words in rules if words[3] == first[3] and words[5] != "socketcall")
    # A datagram sent without connect(), such as a DNS query, fails because the namespace has no route out.
    selections = (names, "sendto,sendmsg,sendmmsg" + ("" if every_send else " -F exit=-ENETUNREACH"))
    lines = [" ".join((*first[:5], selection, *first[6:])) for selection in selections]
    # -A prepends, so that none of the host's `never` rules hides the run. Ours must hide none of theirs.
    return [
        line if "-S openat " in line else line.replace("-a ", "-A ", 1)
        for line in (_narrowed(lines, profile) if is_narrow else lines)
    ]


def profile_rule_lines(machine: str, profile: str, *, is_narrow: bool) -> list[str]:
    lines = rule_lines(machine, [f"-F subj_role={profile}"], key_for(profile))
    return _narrowed(lines, profile) if is_narrow else lines


def render_rules(lines: list[str], *notes: str) -> str:
    return "\n".join((MARKER, *(f"# {note}" for note in notes), *lines)) + "\n"


def rules_for(machine: str, profile: str | None, user: str | None, *, full: bool = False) -> str:
    """Return a rules file for the processes of a profile, of a user, or else of the whole host."""
    machine = {"amd64": "x86_64", "arm64": "aarch64", "i386": "i686", "arm": "armv7l"}.get(machine, machine)
    if profile is not None:
        note = f"The profile {profile} must be loaded first."
        narrow = "The `never` rules leave out routine reads of the system's libraries; --full does not."
        notes = [note] if full else [note, narrow, "Keep the order: the first rule that matches decides."]
        return render_rules(profile_rule_lines(machine, profile, is_narrow=not full), *notes)
    if user is not None:
        uid = int(user) if user.isdecimal() and len(user) < 10 else find_user(user).pw_uid
        note = "uid covers the user's services, and auid what the user does through sudo."
        return render_rules(rule_lines(machine, [f"-F uid={uid}", f"-F auid={uid}"], "fencekernel"), note)
    note = "Every process is logged, at about 1 kB an event: raise max_log_file in auditd.conf."
    return render_rules(rule_lines(machine, [""], "fencekernel"), note)
