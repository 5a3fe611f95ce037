"""Holds what rules know of a session besides the current event: its folders, policy and written files."""

import os
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary, WeakSet, proxy

from fencekernel.agents.behaviour import known_agents
from fencekernel.agents.programs import program_list, program_names
from fencekernel.detect.mentions import Mentions
from fencekernel.model.attribution import AttributedEvent, Member
from fencekernel.model.paths import is_within, normalise
from fencekernel.model.session import Session, SessionChanges, ToolCall
from fencekernel.policy import protections
from fencekernel.policy.globs import Matcher
from fencekernel.policy.model import Policy
from fencekernel.policy.network import parse_destination
from fencekernel.policy.protections import Protection

_MAX_REMEMBERED = 100_000
_SYSTEM = (
    "/usr/", "/lib", "/bin/", "/sbin/", "/etc/", "/proc/", "/sys/", "/dev/", "/run/", "/var/run/", "/opt/",
)  # fmt: skip
_TEMPORARY = ("/tmp/", "/var/tmp/", "/dev/shm/")
# Where a package manager, and not the project, put a program.
PACKAGED = re.compile(r"/(?:node_modules|site-packages|\.?venv|\.tox)/")
_AGENT_FILES = ("files", "sourced", "credentials", "reads", "logs", "runs", "maintains")


class FileOrigin(NamedTuple):
    """What kind of program wrote a file."""

    builder: bool
    downloader: bool


class PathTraits(NamedTuple):
    """What is known of a path: its protection, which agents use it, and the area that it is in."""

    protection: Protection | None
    # (agent, the list in its YAML file that has the path), or ("", "incidental").
    uses: frozenset[tuple[str, str]]
    area: str


_Meaning = Protection | tuple[str, str]
_Value = TypeVar("_Value")


@lru_cache(maxsize=16)
def _known_paths(workspace: str | None, home: str | None) -> tuple[Matcher, list[_Meaning]]:
    """Return a matcher and what each of its globs stands for. Cached, as a matcher speeds up with use."""
    lists = {("", "incidental"): sorted(program_list("incidental"))}
    for name, agent in known_agents().items():
        lists |= {(name, kind): getattr(agent, kind) for kind in _AGENT_FILES}
    sets: list[tuple[_Meaning, Protection]] = [(built_in, built_in) for built_in in protections.built_in()]
    sets += [(key, Protection("", "", "", tuple(paths))) for key, paths in lists.items()]
    globs, meanings = [], []
    for meaning, paths_of in sets:
        for glob in protections.covered(paths_of, workspace, home):
            globs.append(glob)
            meanings.append(meaning)
    return Matcher(globs), meanings


class Context:
    """One session's settings, and the state that its earlier events have built up."""

    def __init__(
        self, session: Session, workspace: str | None, home: str | None, policy: Policy | None
    ) -> None:
        self.session, self.workspace, self.home, self.policy = session, workspace, home, policy
        # The names of its user and its host, for records that have none.
        self.user: str | None = None
        self.host: str | None = None
        # Where grants can change the policy, this returns the one of a given time.
        self.policy_at: Callable[[float], Policy] | None = None
        self.behaviour = known_agents().get(session.agent)
        # It was launched in a network namespace, whose loopback is not the host's.
        self.has_own_network = False
        # The label of the profile that enforces the policy. A run's is not the manifest's name.
        self.label = policy.name if policy else None
        # A folder outside the workspace whose programs are treated like the workspace's.
        self.bundle: str | None = None
        self.written: dict[str, FileOrigin] = {}
        self._links: dict[str, str] = {}
        # Processes that have connected to another host.
        self.online: WeakSet[Member] = WeakSet()
        # For a shell, when a child last joined its input to a connection, and began to read commands.
        self.last_relay: WeakKeyDictionary[Member, float] = WeakKeyDictionary()
        self.last_interactive: WeakKeyDictionary[Member, float] = WeakKeyDictionary()
        self._last_written: WeakKeyDictionary[Member, str] = WeakKeyDictionary()
        # Processes that have read a secret from outside the workspace, with no call to ask for it.
        self.holding_secrets: WeakSet[Member] = WeakSet()
        self._changes = SessionChanges(session)
        # The calls that were refused, by id, and those of file tools by each path that they name.
        self.refused: dict[str, ToolCall] = {}
        self.refused_by_path: dict[str, dict[str, ToolCall]] = {}
        self._mentions: dict[str, Mentions] = {}
        self.refresh()
        self._matcher, self._meanings = _known_paths(workspace, home)
        # A weak proxy, because a reference cycle would keep an ended session in memory.
        self.traits = lru_cache(maxsize=8192)(partial(Context._traits, proxy(self)))

    def refresh(self) -> None:
        """Take in the calls that are new or have changed. Call this when the session has grown."""
        for call in self._changes.calls():
            self._mentions.pop(call.id, None)
            if call.status != "denied":
                self.refused.pop(call.id, None)
                continue
            self.refused[call.id] = call
            for path in self.mentions(call).exact_paths if call.kind != "shell" else ():
                self.refused_by_path.setdefault(path, {})[call.id] = call
        self.log_path = os.path.abspath(self.session.source)

    def _traits(self, path: str) -> PathTraits:
        usual = self.policy.unmoved(path) if self.policy else path
        found = [self._meanings[index] for index in self._matcher.matches(usual)]
        area = self._area(path)
        if self.policy and self.policy.private_tmp.holds(path):
            # Whatever a file there is called, the run itself made it, and it goes with the run.
            return PathTraits(None, frozenset(use for use in found if not isinstance(use, Protection)), area)
        protection = next((meaning for meaning in found if isinstance(meaning, Protection)), None)
        may_be_in_home = area == "other" or (area == "temp" and self.home is None)
        if protection is None and may_be_in_home and (hidden := path.find("/.")) > 0:
            # The real home may be elsewhere, so match the dotfile as if it were in one.
            elsewhere = (self._meanings[index] for index in self._matcher.matches(f"/root{path[hidden:]}"))
            protected = (meaning for meaning in elsewhere if isinstance(meaning, Protection))
            protection = next((secret for secret in protected if secret.category == "secret"), None)
        uses = frozenset(meaning for meaning in found if not isinstance(meaning, Protection))
        return PathTraits(protection, uses, area)

    def _area(self, path: str) -> str:
        if self.workspace and self.workspace not in ("/", self.home) and is_within(path, self.workspace):
            return "workspace"
        if self.bundle and is_within(path, self.bundle):
            return "workspace"
        if (self.home and is_within(path, self.home)) or path.startswith(("/home/", "/root/")):
            return "home"
        folder = path + "/"
        if folder.startswith(_TEMPORARY):
            return "temp"
        return "system" if folder.startswith(_SYSTEM) or path == "/" else "other"

    def is_projects_own(self, program: str | None) -> bool:
        """Return whether a program or script is where the project or the session could have put it."""
        if not program or PACKAGED.search(f"/{program}"):
            return False
        return program[0] != "/" or program in self.written or self._area(program) in ("workspace", "temp")

    def mentions(self, call: ToolCall) -> Mentions:
        if call.id not in self._mentions:
            if len(self._mentions) > 256:
                self._mentions.clear()
            self._mentions[call.id] = Mentions(call, self.workspace, self.home)
        return self._mentions[call.id]

    def wrapped_command(self, member: Member) -> str | None:
        """Return the call's command, if this process is the agent's wrapper around it."""
        call, last = member.call, member.argv[-1] if len(member.argv) > 2 else ""
        if not (call and call.commands and last):
            return None
        if last in call.commands:
            return last
        is_wrapper = self.behaviour is not None and re.search(self.behaviour.wrapper, last)
        return "\n".join(call.commands) if is_wrapper else None

    def real_path(self, path: str, pid: int | None) -> str:
        """Resolve /proc aliases and the links that the session made. Audit logs only the name as given."""
        if path.startswith("/proc/"):
            path = re.sub(r"^/proc/(?:self|thread-self|\d+)/root(?=/)", "", path)
            path = re.sub(r"^/proc/(?:self|thread-self)(?=/)", f"/proc/{pid}", path)
        for _ in range(8 if self._links else 0):
            link = path
            while link and link not in self._links:
                link = link.rpartition("/")[0]
            if not link:
                break
            path = normalise(self._links[link] + path[len(link) :])
        return path

    def remember(self, attributed: AttributedEvent) -> None:
        """Record what later events are judged by. Call this after the rules have run on the event."""
        event, member = attributed.event, attributed.member
        if event.kind == "connect":
            address = parse_destination(event.destination or "")
            if address and address.port not in (0, 53) and not address.is_loopback and not member.is_agent:
                self.online.add(member)
                if member.parent and _is_one_of(member, "relays"):
                    self.last_relay[member.parent] = event.time
        elif event.outcome != "ok" or event.path is None:
            return
        elif event.kind == "open" and event.writes:
            is_download = member in self.online or _is_one_of(member, "fetchers")
            _put_bounded(self.written, event.path, FileOrigin(_is_one_of(member, "builders"), is_download))
            self._last_written[member] = event.path
        elif event.kind == "open" and member.is_agent and attributed.call is None and event.access:
            protection, _, area = self.traits(event.path)
            is_secret = protection and protection.hides and protection.name != "agent-credentials"
            if is_secret and area != "workspace":
                self.holding_secrets.add(member)
        elif event.kind == "exec":
            if member.parent and member.argv[1:] == ["-i"] and _is_one_of(member, "shells"):
                self.last_interactive[member.parent] = event.time
            # For `curl URL > file`, the shell opens the file and then becomes curl.
            if (redirected := self._last_written.pop(member, None)) and _is_one_of(member, "fetchers"):
                _put_bounded(self.written, redirected, FileOrigin(builder=False, downloader=True))
        elif event.kind == "rename" and event.target:
            self._links.pop(event.target, None)
            if link := self._links.pop(event.path, None):
                self._links[event.target] = link
            if writer := self.written.pop(event.path, None):
                self.written[event.target] = writer
        elif event.kind == "link" and event.target and event.target_resolved:
            folder = "" if event.path.startswith("/") else event.target.rpartition("/")[0]
            source = normalise(f"{folder}/{event.path}")
            # A hard link is a file of its own, which outlasts its source. git stores each object that way.
            if (event.syscall or "").startswith("symlink") or self.traits(source)[:2] != (None, frozenset()):
                _put_bounded(self._links, event.target, source)
            elif writer := self.written.get(source):
                _put_bounded(self.written, event.target, writer)
        elif event.kind == "delete":
            self._links.pop(event.path, None)


def _put_bounded(table: dict[str, _Value], key: str, value: _Value) -> None:
    if len(table) >= _MAX_REMEMBERED:
        for old in list(table)[: _MAX_REMEMBERED // 2]:
            del table[old]
    table[key] = value


def _is_one_of(member: Member, kind: str) -> bool:
    return not program_names(member.exe, member.argv).isdisjoint(program_list(kind))
