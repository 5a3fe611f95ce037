"""Prints the digest on one screen."""

from collections import Counter
from collections.abc import Callable, Sequence

from fencekernel.model.json_values import JsonObject
from fencekernel.report import wording
from fencekernel.report.text import STYLES, Printer
from fencekernel.text.display import plural, printable, shorten
from fencekernel.text.masking import mask

_INDENT, _WIDTH = 11, 120
_SCREEN_LINES = 24
_LIMITS = {"Altered": 1, "Sessions": 3, "Refused": 3, "Grants": 2, "Gaps": 2}


def _safe(text: str, limit: int = _WIDTH - _INDENT) -> str:
    return shorten(printable(mask(text)), limit)


def _activity(group: JsonObject) -> str:
    who = f"{group['user']}@{group['host']}" if "host" in group else group["user"]
    live = f" ({group['live']} live)" if group["live"] else ""
    where = f" in {shorten(group['workspace'], 40)}" if "workspace" in group else ""
    counts = f"{plural(group['sessions'], 'session')}{live}, {plural(group['calls'], 'call')}"
    return f"{who} ran {group['agent']}{where}: {counts}"


def _refusal(refusal: JsonObject) -> str:
    what = f"{refusal['count']:,}x {refusal.get('action')}"
    if "fix" in refusal:
        where = f" in {refusal['manifest']}" if "manifest" in refusal else ""
        resource = "" if refusal.get("resource", "") in refusal["fix"] else f" {refusal.get('resource')}"
        return f"{what}{resource}: {refusal['fix']}{where}"
    why = f"protected ({refusal['protection']})" if "protection" in refusal else "no line allows it"
    return f"{what} {refusal.get('resource')}: {why}"


def _grant(grant: JsonObject) -> str:
    reason = f" ({grant['reason']})" if "reason" in grant else ""
    return f"{grant.get('action')} {grant.get('target')}, by {grant.get('by')}: {grant.get('status')}{reason}"


class _DigestPrinter:
    def __init__(self, *, everything: bool) -> None:
        self._out, self._everything = Printer(), everything

    def line(self, title: str, *parts: str | tuple[str, str]) -> None:
        self._out.line((title.ljust(_INDENT), "bold"), *parts)

    def section(
        self, title: str, items: Sequence[JsonObject], describe: Callable[[JsonObject], str], limit: int = 0
    ) -> None:
        shown = items if self._everything else items[: _LIMITS[title]]
        for number, item in enumerate(shown):
            self.line(
                "" if number else title,
                _safe(describe(item), limit or (4000 if self._everything else _WIDTH - _INDENT)),
            )
        self.rest(title, len(items), len(shown))

    def rest(self, title: str, count: int, shown: int, note: str = "") -> None:
        if not count:
            self.line(title, ("none", "dim"))
        elif count > shown:
            self.line("", (f"and {count - shown:,} more{note} (--all)", "dim"))

    def findings(self, findings: list[JsonObject], room: int) -> None:
        shown = findings if self._everything or len(findings) <= room else findings[: room - 1]
        for number, found in enumerate(shown):
            what = _safe(f"{found['title']}: {found['resource']}", 400 if self._everything else 74)
            who = _safe(
                f"{shorten(found['user'], 10)}, {found['session'][: None if self._everything else 22]}", 200
            )
            severity = (f"{found['severity']:9}", STYLES[found["severity"]])
            self.line("" if number else "Attention", severity, what, (f" ({who})", "dim"))
        counts = wording.describe_counts(Counter(found["severity"] for found in findings[len(shown) :]))
        self.rest("Attention", len(findings), len(shown), f": {counts}")

    def hosts(self, hosts: list[JsonObject]) -> None:
        names = [host["host"] for host in hosts]
        shown = names if self._everything else [shorten(name, 24) for name in names[:4]]
        more = f", and {len(names) - len(shown):,} more" if len(names) > len(shown) else ""
        self.line("New hosts", _safe(", ".join(shown) + more, 1 << 20) or ("none", "dim"))


def print_digest(digest: JsonObject, *, everything: bool) -> None:
    out, activity = _DigestPrinter(everything=everything), digest["activity"]
    if digest["altered"]:
        out.section(
            "Altered",
            digest["altered"],
            lambda part: f"{part['file']}; run `fencekernel evidence verify`",
            4000,
        )
    sessions, users = sum(group["sessions"] for group in activity), len({group["user"] for group in activity})
    since = digest["since"][:16].replace("T", " ")
    out.line("Since", f"{since} UTC: {plural(sessions, 'session')} of {plural(users, 'user')}")
    if not activity:
        stored = plural(digest["stored_sessions"], "stored session")
        out.line("", f"the latest of {stored} ended at {digest['latest']}; pass an earlier --since")
        return
    out.section("Sessions", activity, _activity)
    # The findings get the lines that the other sections leave. The heading and the hosts take one each.
    counts = {
        "Sessions": activity,
        "Refused": digest["refused"],
        "Grants": digest["grants"],
        "Gaps": digest["gaps"],
    }
    taken = sum(min(max(len(items), 1), _LIMITS[title] + 1) for title, items in counts.items())
    out.findings(digest["findings"], _SCREEN_LINES - 2 - taken - min(len(digest["altered"]), 2))
    # A line for the manifest is of no use once it is cut.
    out.section("Refused", digest["refused"], _refusal, 400)
    out.hosts(digest["new_hosts"])
    out.section("Grants", digest["grants"], _grant)
    out.section("Gaps", digest["gaps"], lambda gap: f"{plural(gap['sessions'], 'session')}: {gap['message']}")
