"""Times the digest, searches and the dashboard's pages on a large store, beside reading its recordings."""

import random
import re
import statistics
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from bench import workloads
from bench.timing import judge, once
from fencekernel.evidence.chain import Head
from support.auditlog import HOME
from support.cli import COMMAND
from support.dashboard import dashboard
from support.story import Story

SESSIONS, EVENTS = 1000, 5000
_LINK = re.compile(r'^\{"seq": \d+, "prev": "\w+", (.*), "hash": "\w+"\}$')
_TIME = re.compile(r"2027-01-15T08")


def write_store(folder, count):
    """Record one session of mixed calls, and store it `count` times: for 20 users, at different hours.

    Each copy has a workspace of its own, so that few paths are shared. One in 100 has a theft.
    """
    templates = []
    for has_theft in (False, True):
        work, log = folder / f"work-{has_theft}", workloads.FullLog(forks=True)
        work.mkdir()
        story = Story(work, log)
        pick = random.Random(1)
        while log.serial - 100 < EVENTS:
            workloads.mixed_call(story, pick)
        with story.script() as script:
            script.read(f"{HOME}/.ssh/id_rsa" if has_theft else "README.md")
            script.connect(("198.51.100.80" if has_theft else "127.0.0.1", 8080))
        assert story.correlate("--record", work / "store").status == 0
        lines = (work / "store" / story.session / "0001.jsonl").read_text().splitlines()
        templates.append("\n".join(_LINK.match(line)[1] for line in lines))
    for number in range(count):
        name, hour = (
            f"{number:08}-aaaa",
            f"2027-{1 + number // 672:02}-{1 + number // 24 % 28:02}T{number % 24:02}",
        )
        text = _TIME.sub(hour, templates[number % 100 == 50]).replace("11111111-aaaa", name)
        text = text.replace("/srv/app", f"/srv/app{number}").replace(
            '"uid": 1000', f'"uid": {1000 + number % 20}'
        )
        head, lines = Head(), []
        for members in text.replace('"user": "sam"', f'"user": "user{number % 20}"').split("\n"):
            line, head = head.finish(head.begin(members))
            lines.append(line)
        (folder / "store" / name).mkdir(parents=True)
        (folder / "store" / name / "0001.jsonl").write_bytes(b"".join(lines))


def _fetch(address):
    began = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as response:
        return time.perf_counter() - began, response.read().decode()


def bench_store(folder, count=SESSIONS):
    subprocess.run([sys.executable, "-m", "bench.store", folder, str(count)], check=True)
    store = folder / "store"
    size = sum(part.stat().st_size for part in store.glob("*/*.jsonl"))
    indexing, _ = once([*COMMAND, "digest", store, "--since", "2027-01-01"])
    reading, _ = once([*COMMAND, "report", store])
    print(f"{count:,} sessions, {size >> 20:,} MB; report {reading:.0f} s, indexing {indexing:.0f} s")
    judge("the index / the recordings, size", (store / ".index.sqlite").stat().st_size / size, 1)

    def show(name, times):
        seconds = statistics.median(times)
        judge(f"{name} / report, in hundredths", 100 * seconds / reading, 1, f"{seconds:.2f} s")

    for name, arguments in {
        "digest of all": ["digest", "--since", "2027-01-01"],
        "search by path": ["search", "--path", "~/.ssh/id_rsa"],
        "search by a glob in any folder": ["search", "--path", "*_rsa*"],
        "search by address": ["search", "--address", "198.51.100.0/24"],
    }.items():
        assert (
            "198.51" in (out := subprocess.check_output([*COMMAND, *arguments, store], text=True))
            or "id_rsa" in out
        )
        show(name, [once([*COMMAND, *arguments, store])[0] for _ in range(5)])
    with dashboard(store) as server:
        keys = re.findall('id="session-(\\w+)"', _fetch(server.address)[1])
        pages = {
            "page: sessions": ["/?"] * 5,
            # A different one each time, since the server remembers the last few.
            "page: a session": [f"/session/{key}?" for key in keys[:5]],
            "page: search by path": ["/search?path=id_rsa&"] * 5,
            "page: search by address": ["/search?address=192.0.2.10&"] * 5,
        }
        for name, paths in pages.items():
            show(name, [_fetch(f"{server.origin}{path}token={server.token}")[0] for path in paths])


if __name__ == "__main__":
    write_store(Path(sys.argv[1]), int(sys.argv[2]))
