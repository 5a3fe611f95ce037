"""Renders the audit rules that attribution needs."""

from fencekernel.model.errors import InputError
from fencekernel.policy.model import MARKER
from fencekernel.system import data


def key_for(profile: str) -> str:
    return f"fencekernel-{profile}"


def rule_lines(machine: str, conditions: list[str], key: str) -> list[str]:
    """Return a set of rules for each condition, such as `-F uid=1000`. An empty one means everybody."""
    table = data.load(data.folder("rules") / "audit.yaml")
    if machine not in table["machines"]:
        hint = f"pass --arch with one of: {', '.join(table['machines'])}"
        raise InputError(f"there are no audit rules for {machine}", hint=hint)
    lines: list[str] = []
    for condition in conditions:
        for width, abi in table["machines"][machine].items():
            # One name that the architecture lacks makes auditctl refuse the rule, and skip all later ones.
            lacking = table["lacks"].get(abi, [])
            selections = [
                ",".join(name for name in names if name not in lacking)
                for names in table["syscalls"].values()
            ]
            if abi in table["socketcall"]:
                selections.append("socketcall -F a0=3")
            lines += (
                " ".join(
                    filter(None, (f"-a always,exit -F arch={width} -S {selection}", condition, f"-k {key}"))
                )
                for selection in selections
            )
    return lines


def run_rule_lines(machine: str, profile: str, *, every_send: bool = False) -> list[str]:
    """As few rules as will do, since each costs a launch time. The launcher runs only native programs."""
    first = profile_rule_lines(machine, profile)[0].split()
    native = [line.split() for line in profile_rule_lines(machine, profile) if first[3] in line]
    names = ",".join(words[5] for words in native if words[5] != "socketcall")
    # A datagram that is sent with no connect, as to a name server, finds no route out of the namespace.
    selections = (names, "sendto,sendmsg,sendmmsg" + ("" if every_send else " -F exit=-ENETUNREACH"))
    return [" ".join((*first[:5], selection, *first[6:])) for selection in selections]


def profile_rule_lines(machine: str, profile: str) -> list[str]:
    return rule_lines(machine, [f"-F subj_role={profile}"], key_for(profile))


def render_rules(lines: list[str], *notes: str) -> str:
    return "\n".join((MARKER, *(f"# {note}" for note in notes), *lines)) + "\n"
