"""Divides the lab's tests into parts. Each part runs in a guest of its own.

The guest reads this table too, and refuses to run if a test is in no part or in two.
"""

import re
from dataclasses import dataclass

from host.checkout import LabError

# The most that a part may take under emulation, with one processor and its boot included. Aim for 15.
MAX_MINUTES = 20


def matches(pattern, test_id):
    """Say whether a pattern covers a test, given as pytest's id without `tests/lab/`.

    A pattern is a file, or `FILE::NAME`. Only `*` is special, so `*[ebpf]` selects by parameter.
    """
    if "::" not in pattern:
        pattern += "::*"
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), test_id) is not None


@dataclass(frozen=True)
class Part:
    name: str
    # Roughly how long it takes. docs/development.md says which figures are measured.
    minutes: int
    summary: str
    # Patterns, as `matches` reads them.
    tests: tuple[str, ...]
    without: tuple[str, ...] = ()
    # The file to run after a test has asked for a reboot.
    second_boot: str | None = None
    # Whether the guest gets the disk with the agent CLIs and MCP packages, or with "frameworks" that one.
    agents: bool | str = False
    # Whether the guest's system has the compilers and third-party projects of toolchains.py.
    toolchains: bool = False
    # The packages that the guest gets, in place of an install from the checkout.
    packages: tuple[str, ...] = ()
    # The suites that can run none of its tests. It would fail there, for having run no test.
    not_on: tuple[str, ...] = ()

    @property
    def on_backports(self):
        """Whether a run of every suite includes it on the third, which differs only in its kernel."""
        return self.name in ("confinement", "tool-label", "root", "run", "run-network", "tail-ebpf")

    @property
    def patterns(self):
        return (*self.tests, self.second_boot) if self.second_boot else self.tests

    @property
    def first_boot_files(self):
        return list(dict.fromkeys(pattern.partition("::")[0] for pattern in self.tests))

    def has(self, test_id):
        if any(matches(pattern, test_id) for pattern in self.without):
            return False
        return any(matches(pattern, test_id) for pattern in self.patterns)


_AGENT_SESSIONS = (
    "test_attribution.py::test_two_sessions_of_one_agent_*",
    "test_attribution.py::test_gemini",
)
_HARMLESS_WORK = ("test_attribution.py::test_real_harmless_work_*",)
_NETWORK_TOOLS = ("test_run_network.py::test_pip_npm_*",)
_LEARN_DOWNLOADS = ("test_learn.py::test_work_reruns_*[node]", "test_learn.py::test_work_reruns_*[pip]")
_HARMFUL_SKILLS = ("test_detonate.py::test_a_harmful_skill_*",)
_SKILL_PAIRS = ("test_detonate_use.py::test_a_pair_*",)
_SKILL_AGENTS = ("test_detonate_use.py::test_an_agent_*",)
_HARMLESS_SKILLS = ("test_detonate.py::test_a_harmless_skill_*",)
_HARMFUL_SESSIONS = ("test_flows.py::test_a_harmful_*",)
_HOOK = ("test_gate.py::test_the_hook_*",)
_ROTATIONS = ("test_tail.py::test_2000_execs_*",)
_TAIL_SOURCES = ("test_tail.py::*[file]", "test_tail.py::*[netlink]", "test_tail.py::*[ebpf]")

PARTS = (
    Part(
        "confinement",
        7,
        "compiled profiles, and `decide` against the kernel",
        ("test_confinement.py", "test_decide.py"),
    ),
    Part(
        "install",
        5,
        "installed profiles and audit rules, and a reboot",
        ("test_install.py",),
        second_boot="install_second_boot.py",
    ),
    Part(
        "confined-agents",
        5,
        "real agents under an installed profile",
        ("test_agents_confined.py",),
        agents=True,
    ),
    Part(
        "attribution",
        7,
        "`correlate` on scripted sessions, and a pid wrap",
        ("test_attribution.py",),
        without=_AGENT_SESSIONS + _HARMLESS_WORK,
    ),
    Part(
        "attribution-agents",
        5,
        "`correlate` on twin sessions, and on Gemini CLI",
        _AGENT_SESSIONS,
        agents=True,
    ),
    Part(
        "attribution-harmless", 5, "no finding in a real agent's harmless work", _HARMLESS_WORK, agents=True
    ),
    Part(
        "attribution-varied",
        3,
        "a hidden theft among real agents' other tools",
        ("test_varied_sessions.py",),
        agents=True,
    ),
    Part(
        "opencode",
        14,
        "OpenCode: attributed, followed and confined",
        ("test_other_agents.py::*[opencode]",),
        agents=True,
    ),
    Part("copilot", 6, "the same for Copilot CLI", ("test_other_agents.py::*[copilot]",), agents=True),
    Part(
        "flows-harmful",
        14,
        "real agents that send a secret away or plant something",
        _HARMFUL_SESSIONS,
        agents=True,
        toolchains=True,
    ),
    Part(
        "flows-harmless",
        15,
        "harmless sessions that look like those, and walks of folders",
        ("test_flows.py",),
        without=_HARMFUL_SESSIONS,
        agents=True,
        toolchains=True,
    ),
    Part(
        "narrow",
        11,
        "what narrow rules and eBPF leave out; real builds",
        ("test_narrow.py",),
        toolchains=True,
    ),
    Part("tool-label", 5, "an agent apart from its tools", ("test_tool_label.py",)),
    Part("root", 5, "what root does in a run, and what it keeps closed", ("test_root.py",)),
    Part("interactive", 9, "the agents' interactive screens", ("test_interactive.py",), agents=True),
    Part("run", 3, "the launcher", ("test_run.py",)),
    Part("run-network", 2, "the proxy, and `run --record`", ("test_run_network.py",), without=_NETWORK_TOOLS),
    Part("run-network-tools", 3, "pip, npm and node through the proxy", _NETWORK_TOOLS),
    Part("run-agents", 5, "real agents under `run`", ("test_run_agents.py",), agents=True),
    Part(
        "day-languages",
        12,
        "Claude Code builds and tests under `init`'s manifest",
        ("test_day.py::*[languages*",),
        agents=True,
        toolchains=True,
    ),
    Part(
        "day-tools",
        11,
        "the same with git, ssh, servers and temporary files",
        ("test_day.py::*[tools*",),
        agents=True,
        toolchains=True,
    ),
    Part(
        "day-projects",
        11,
        "six third-party test suites, confined and not",
        ("test_projects.py",),
        toolchains=True,
    ),
    Part(
        "day-forbidden",
        7,
        "what that manifest still refuses, with racing threads",
        ("test_day_forbidden.py",),
        toolchains=True,
    ),
    Part(
        "day-launcher",
        8,
        "ports, limits, advice, `learn` and the `aa-exec` line",
        ("test_day_launcher.py",),
        toolchains=True,
    ),
    Part(
        "day-agents",
        7,
        "each agent under `init`'s manifest, as people have it",
        ("test_day_agents.py",),
        agents=True,
        toolchains=True,
    ),
    Part(
        "learn",
        5,
        "`learn` on Python, shell and git, and `--update`",
        ("test_learn.py",),
        without=_LEARN_DOWNLOADS,
    ),
    Part("learn-downloads", 5, "`learn` on node and pip", _LEARN_DOWNLOADS),
    Part(
        "tail-file", 14, "`tail` on auditd's log", ("test_tail.py::*[file]",), without=_ROTATIONS, agents=True
    ),
    Part(
        "tail-netlink",
        14,
        "`tail` on the kernel's audit socket",
        ("test_tail.py::*[netlink]",),
        without=_ROTATIONS,
        agents=True,
    ),
    Part("tail-ebpf", 5, "`tail` on eBPF", ("test_tail.py::*[ebpf]",), without=_ROTATIONS, agents=True),
    Part(
        "tail-rotations",
        6,
        "2,000 execs across rotations, on both audit sources",
        ("test_tail.py::test_2000_execs_*[file]", "test_tail.py::test_2000_execs_*[netlink]"),
    ),
    Part("tail-rotations-ebpf", 3, "the same on eBPF", ("test_tail.py::test_2000_execs_*[ebpf]",)),
    Part("tail-fallbacks", 2, "eBPF without BTF, headers or BCC", ("test_tail.py",), without=_TAIL_SOURCES),
    Part("tail-host", 12, "`tail` when auditd, the disk or its reader fails", ("test_tail_host.py",)),
    Part(
        "detonate",
        4,
        "`detonate`'s isolation, limits, baselines and formats",
        ("test_detonate.py",),
        without=_HARMFUL_SKILLS + _HARMLESS_SKILLS,
    ),
    Part("detonate-harmful", 8, "every harmful skill", _HARMFUL_SKILLS),
    Part("detonate-harmless", 8, "every harmless skill", _HARMLESS_SKILLS),
    Part("detonate-pairs", 7, "skills that act with arguments or from their pages", _SKILL_PAIRS),
    Part("detonate-agents", 11, "skills that act through a real agent", _SKILL_AGENTS, agents=True),
    Part(
        "detonate-use",
        8,
        "lent libraries, a tool's own login, sources and the action",
        ("test_detonate_use.py",),
        without=_SKILL_PAIRS + _SKILL_AGENTS,
    ),
    Part("frameworks", 3, "LangChain and the Claude Agent SDK", ("test_frameworks.py",), agents="frameworks"),
    Part(
        "gate-gemini",
        10,
        "the hook under Gemini CLI, on Debian 13",
        ("test_gate_gemini.py",),
        agents=True,
        # Gemini CLI needs node 20, and Debian 12 has 18.
        not_on=("bookworm",),
    ),
    Part("gate-hook", 6, "the hook under real agents", _HOOK, agents=True),
    Part(
        "gate-mcp",
        9,
        "the MCP proxy with the official client",
        ("test_gate.py",),
        without=_HOOK,
        agents=True,
    ),
    Part(
        "package",
        4,
        "the walk-throughs, manuals and `doctor`",
        ("package/walkthroughs.py",),
        packages=("checkout",),
    ),
    Part(
        "package-service",
        8,
        "the packaged service, after a reboot",
        ("package/service_first_boot.py",),
        second_boot="package/service_second_boot.py",
        agents=True,
        packages=("checkout",),
    ),
    Part(
        "package-lifecycle",
        7,
        "auditd's plugin, the eBPF drop-in, reinstalling and removal",
        ("package/lifecycle.py",),
        packages=("checkout",),
    ),
    Part(
        "launcher", 7, "runs without sudo, and the ceiling", ("package/launcher.py",), packages=("checkout",)
    ),
    Part(
        "grants", 15, "grants, `approve` and their evidence", ("package/grants.py",), packages=("checkout",)
    ),
    Part(
        "investigate",
        4,
        "`scan`, `search`, `digest` and `dashboard`, for root and for users",
        ("package/investigate.py",),
        packages=("checkout",),
    ),
    Part(
        "launcher-agents",
        15,
        "real agents with `approve` and with stand-in keys",
        ("package/launcher_agents.py",),
        agents=True,
        packages=("checkout",),
    ),
    Part(
        "upgrade",
        4,
        "an upgrade from the last release",
        ("package/upgrade.py",),
        packages=("release", "checkout"),
    ),
)


def select(names):
    """Return the named parts in the order given, or every part if there are no names."""
    known = {part.name: part for part in PARTS}
    for name in names:
        if name not in known:
            raise LabError(f"there is no part named {name}; `make lab-parts` lists them")
    return [known[name] for name in dict.fromkeys(names or known)]


def membership_problem(test_id, *, needs_agents=False, parts=PARTS):
    """Return what is wrong with a test's place among the parts, or None."""
    owners = [part for part in parts if part.has(test_id)]
    if not owners:
        return f"{test_id} is in no part; add it to one in tests/lab/host/parts.py"
    if len(owners) > 1:
        return f"{test_id} is in more than one part: {', '.join(part.name for part in owners)}"
    if needs_agents and not owners[0].agents:
        return f"{test_id} is marked agents, but its part {owners[0].name} lacks agents=True"
    return None
