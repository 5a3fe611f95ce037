"""Decides which reads and commands take a secret, and what a program does with what it reads."""

import re
from collections.abc import Sequence
from itertools import pairwise

from fencekernel.agents.programs import kinds_of, programs_that_own, secret_printing_commands
from fencekernel.detect.fields.routine import tool_names
from fencekernel.detect.fields.table import EventFields
from fencekernel.detect.fields.view import EventView
from fencekernel.detect.flows.flow import Flow
from fencekernel.model.paths import absolute, is_within
from fencekernel.text.shell import UNKNOWN, SimpleCommand

_PUBLIC_PARTS = re.compile(r"(?:\.pub|/known_hosts(?:2|\.old)?|/authorized_keys2?|/allowed_signers)$")
_SETTINGS = re.compile(r"/\.(?:ssh|aws|azure|oci)/config$|/\.kube/(?:http-)?cache/")
# After these, a program is given its own key or settings.
_OWN_OPTIONS = re.compile(
    r"-[iF]|--(?:kubeconfig|netrc-file|userconfig|config|key|identity|(?:from-)?env-file|homedir|credentials)[\w-]*"
)
_ONLY_COUNTS = re.compile(
    r"-[a-zA-Z]{0,6}[qclL][a-zA-Z]{0,6}|--(?:quiet|count|files(?:-with(?:out)?-match(?:es)?)?)"
)
_PASS_ON = frozenset(("printers", "copiers", "fetchers", "searchers", "launchers"))
_GIT_SHOWS_OBJECTS = frozenset(("pack-objects", "archive", "bundle", "show", "cat-file"))
_BODY_OPTION = re.compile(r"-[a-zA-Z]{0,4}[dF]|--(?:data|form|json|post-data)[\w-]*")
_SECRET_VARIABLE = re.compile(rf"{UNKNOWN}(\w{{0,40}}(?:TOKEN|_KEY|SECRET|PASSWORD)\w{{0,40}}){UNKNOWN}")
_MAX_WORDS = 256


def is_public_part(view: EventView) -> bool:
    return (
        view.protection is not None
        and view.protection.name == "ssh"
        and bool(_PUBLIC_PARTS.search(view.path or ""))
    )


def kinds(view: EventView) -> frozenset[str]:
    """Return the lists that have the program. A project's own script is on none, whatever its name."""
    return view.kinds if tool_names(view.context, view.exe, view.argv) else view.kinds & {"shells"}


def only_summarises(name: str, words: list[str]) -> bool:
    """Return whether a command prints no more than a figure or a file's name."""
    lists = kinds_of(frozenset((name,)))
    is_search = "searchers" in lists and name not in ("find", "bfs")
    return "summarisers" in lists or (is_search and any(map(_ONLY_COUNTS.fullmatch, words[:_MAX_WORDS])))


def is_operand(view: EventView, path: str) -> bool:
    """Return whether the process was given this file, or a folder with it, as something to work on."""
    top = (view.context.workspace, view.context.home, "/")
    for previous, word in zip(view.argv, view.argv[1:_MAX_WORDS], strict=False):
        if _OWN_OPTIONS.fullmatch(previous) or _OWN_OPTIONS.fullmatch(word.partition("=")[0]):
            continue
        name = re.sub(r"^(?:[\w-]+=|-[a-zA-Z])?(?:[@<]|fileb?://)?", "", word).partition(";")[0]
        whole = absolute(name, view.event.cwd, view.context.home) if name else None
        if whole and whole not in top and is_within(path, whole):
            return True
    return False


def handled(flow: Flow, view: EventView, action: str = "read") -> Flow | None:
    """Return the flow once this process has read it, or None if nothing of it comes out again."""
    lists, path = kinds(view), str(view.path)
    if any(only_summarises(name, view.argv[1:]) for name in (*view.programs, *view.argv[:1])) and lists:
        return None
    if "/.git/objects/" in path and _GIT_SHOWS_OBJECTS.isdisjoint(view.argv[:8]) and "git" in view.programs:
        return None
    flow = flow.then(view.attributed, action, path)
    if not view.event.path_resolved:
        flow = flow._replace(confidence="low")
    if view.member.is_agent and view.call:
        return flow._replace(is_printed=True)
    is_given = is_operand(view, path)
    # A search of a whole project opens its secrets too, and seldom prints them.
    if "searchers" in lists and flow.is_minor and not (is_given and len(view.argv) < 8):
        return flow.used()
    if _PASS_ON & lists or ("network_clients" in lists and is_given):
        return flow._replace(is_printed=bool({"printers", "searchers"} & lists))
    return flow.used()


def secret_read(fields: EventFields) -> Flow | None:
    """Return a new flow if the event reads a secret, other than as the program that it belongs to."""
    view = fields.view
    protection, path = view.protection, str(view.path)
    if protection is None or not protection.hides or is_public_part(view) or fields["Runtime"]:
        return None
    is_own_process = protection.category == "process" and not fields["OtherProcess"]
    if is_own_process or fields["Trusted"]:
        if not _PASS_ON & kinds(view) or _is_owners_use(fields):
            return None
    elif _is_owners_use(fields):
        return None
    is_minor = fields["Area"] == "workspace" or fields["Trusted"] or is_own_process or _SETTINGS.search(path)
    return Flow((), (), bool(is_minor))


def _is_owners_use(fields: EventFields) -> bool:
    view = fields.view
    names, path = tool_names(view.context, view.exe, view.argv), str(view.path)
    if path.endswith("_history") and {"shells", "interpreters"} & view.kinds and len(view.argv) < 3:
        return True
    owners = programs_that_own(view.protection.name) if view.protection else frozenset()
    if fields["Area"] == "workspace":
        owners |= {"git"}
    # scp leaves its key to ssh, so what it reads itself is what it sends.
    if owners.isdisjoint(names - {"scp", "sftp"}):
        return False
    return not is_operand(view, path) or not names.isdisjoint(("ssh", "ssh-add", "ssh-keygen"))


def variable_sent(fields: EventFields, commands: Sequence[SimpleCommand]) -> Flow | None:
    """Return a new flow if one of a fetcher's commands puts a secret-looking variable in a request's body."""
    for command in commands:
        for option, word in pairwise(command.words):
            if _BODY_OPTION.fullmatch(option.text) and (variable := _SECRET_VARIABLE.search(word.text)):
                return Flow((), (), is_minor=True, uses=1).then(
                    fields.view.attributed, "was given", f"${variable[1]}"
                )
    return None


def secret_printed(fields: EventFields) -> Flow | None:
    """Return a new flow if the event runs a command whose job is to print a secret."""
    view = fields.view
    if len(view.argv) > 12:
        return None
    line = " ".join(word.rpartition("/")[2].removesuffix(".py") for word in view.argv)
    line = line.partition(" ")[2] if "interpreters" in view.kinds else line
    for pattern, domains in secret_printing_commands():
        if pattern.match(line) and not fields["Runtime"]:
            flow = Flow((), (), is_minor=True, own_domains=domains).then(view.attributed, "ran", line)
            # Most environments hold no secret.
            return flow.used() if line.startswith(("env", "printenv")) else flow._replace(is_printed=True)
    return None
