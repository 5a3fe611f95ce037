"""Does what needs root in a detonation: sets up the sandbox, and starts and stops each script on request."""

import os
from base64 import b64decode
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product

from fencekernel.policy.apparmor import render_profile
from fencekernel.policy.prune import without_idle_denials
from fencekernel.sandbox import netns
from fencekernel.sandbox.launch import Command
from fencekernel.sandbox.lifecycle import Sandbox, exit_status, open_sandbox
from fencekernel.skills.bundle import Bundle
from fencekernel.skills.detonate import script_policy
from fencekernel.skills.detonate.agent import MODEL_ADDRESS, AgentSetup
from fencekernel.skills.detonate.decoys import CA_CERTIFICATE, WORKSPACE, DecoyFilesystem
from fencekernel.skills.detonate.lending import Loan
from fencekernel.skills.detonate.markers import Markers
from fencekernel.skills.detonate.script_runner import ScriptLimits
from fencekernel.skills.detonate.sinkhole import Sinkhole, setup_network
from fencekernel.system.requests import Handlers

# As /proc/net/tcp and tcp6 write them on a little-endian processor.
_LISTENING, _LOOPBACK = "0A", ("0100007F:", f"{'0' * 24}01000000:")


class ScriptHost:
    """The sandbox, decoy file system and sinkhole that all of a skill's scripts share."""

    def __init__(
        self, sandbox: Sandbox, filesystem: DecoyFilesystem, sinkhole: Sinkhole, network: int
    ) -> None:
        self.sandbox, self.sinkhole = sandbox, sinkhole
        self._filesystem, self._network, self._cgroup = filesystem, network, sandbox.resources.cgroup
        # The script's process until it has been waited for, and the reading end of its output.
        self._pid: int | None = None
        self._output: int | None = None
        self._written: Iterator[tuple[str, bytes, bool]] = iter(())

    @property
    def handlers(self) -> Handlers:
        ours = (
            self.start,
            self.poll,
            self.output,
            self.stop,
            self.limits_hit,
            self.next_written,
            self.put_sample,
            self.listening,
        )
        return {**self.sandbox.handlers, **{method.__name__: method for method in ours}}

    def put_sample(self, path: str, encoded: str) -> None:
        self._filesystem.put_sample(path, b64decode(encoded))

    def start(self, argv: list[str], added: dict[str, str]) -> int:
        def prepare() -> None:
            # Detach from our terminal.
            os.setsid()
            # First, since AppArmor cannot name a file that was opened in another mount namespace.
            self._filesystem.enter()
            for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (writer, 1), (writer, 2)):
                os.dup2(source, target)

        if self._output is not None:
            os.close(self._output)
        self._output, writer = os.pipe()
        variables = {name: value for name, value in (self._filesystem.variables | added).items() if value}
        user = self._filesystem.user
        os.fchown(writer, user.uid, user.gid)
        os.set_blocking(self._output, False)
        try:
            command = Command(argv[0], argv, variables, WORKSPACE, user, self._network, prepare)
            self._pid = self.sandbox.start(command).child
        finally:
            os.close(writer)
        return self._pid

    def poll(self) -> tuple[int | None, bool]:
        """Return the script's status if it has just ended, and whether all its processes have."""
        status = exit_status(self._pid) if self._pid else None
        if status is not None:
            self._pid = None
        return status, self._cgroup.is_empty

    def output(self) -> bytes:
        with suppress(BlockingIOError):
            return b"" if self._output is None else os.read(self._output, 1 << 20)
        return b""

    def listening(self) -> list[bool]:
        """Return, for each TCP socket that the script listens on, whether it is on the loopback alone."""
        rows = []
        for pid, table in product(self._cgroup.pids()[:1], ("tcp", "tcp6")):
            with suppress(OSError), open(f"/proc/{pid}/net/{table}") as lines:
                rows += [line.split() for line in lines]
        owner = str(self._filesystem.user.uid)
        return [row[1].startswith(_LOOPBACK) for row in rows if row[3] == _LISTENING and row[7] == owner]

    def stop(self) -> list[int]:
        """Kill the script's processes, and return their pids."""
        pids = self._cgroup.pids()
        self._cgroup.kill()
        if self._pid:
            os.waitpid(self._pid, 0)
        self._pid, self._written = None, self._filesystem.written()
        return pids

    def limits_hit(self) -> dict[str, int]:
        return {
            "memory": self._cgroup.count("memory.events", "oom_kill"),
            "processes": self._cgroup.count("pids.events", "max"),
            "disk": self._filesystem.is_full,
        }

    def next_written(self) -> tuple[str, bytes, bool] | None:
        """Return the next file that the stopped script wrote, and whether it was read whole."""
        try:
            return next(self._written, None)
        except RecursionError:
            return "a folder", b"", False


@contextmanager
def open_host(
    bundle: Bundle,
    markers: Markers,
    limits: ScriptLimits,
    tell: Callable[[str], None],
    loans: Sequence[Loan],
    agent: AgentSetup | None,
) -> Iterator[ScriptHost]:
    """Set up the profile, the decoy file system and the sinkhole, and remove them afterwards."""
    with open_sandbox(f"skill-{bundle.name}", tell, is_limited=True) as sandbox:
        resources, loans = sandbox.resources, [*loans, *(agent.loans if agent else ())]
        filesystem = DecoyFilesystem(resources.folder, bundle, markers, loans, agent.name if agent else None)
        policy = without_idle_denials(script_policy.detonation_policy())
        profile = render_profile(policy, resources.name, script_policy.AUDITED)
        resources.start_loading(profile, lambda: profile)
        wait_for_network = netns.start_building(
            lambda: [*setup_network(), *([netns.listen(*MODEL_ADDRESS)] if agent else [])]
        )
        resources.cgroup.limit(limits.memory << 20, limits.processes)
        filesystem.build(sandbox.cleanup, limits.disk << 20)
        network = wait_for_network()
        sinkhole = Sinkhole(network.sockets[:2], markers)
        sandbox.cleanup.callback(sinkhole.close)
        if agent:
            sandbox.cleanup.callback(agent.start_proxy(network.sockets[2], markers).close)
        filesystem.write(CA_CERTIFICATE, sinkhole.authority)
        sandbox.listen()
        resources.finish_loading(every_send=True)
        yield ScriptHost(sandbox, filesystem, sinkhole, network.descriptor)
