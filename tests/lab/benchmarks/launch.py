"""Measures what `run` costs to start and what its proxy costs, for `make lab-bench ARGS=run`."""

import statistics
import subprocess
import time

from guest import machine, running, web

ROUNDS = 5
OFFLINE = "name: bench\n"
ONLINE = f"""\
name: bench
runtimes: [shell]
capabilities:
  process: {{execute: [curl]}}
  network: {{enabled: true, domains: [{web.HOST}], addresses: [{web.ADDRESS}]}}
"""


def seconds(argv, root):
    began = time.perf_counter()
    subprocess.run(argv, cwd=root, env=running.AS_UNDER_SUDO, check=True, capture_output=True)
    return time.perf_counter() - began


def main():
    machine.keep_every_record()
    root = running.fresh("bench", {"offline.yaml": OFFLINE, "online.yaml": ONLINE})
    commands = [["python3", "-c", "pass"]]
    commands += [
        ["fencekernel", "run", f"{name}.yaml", "--trust", "--", "true"] for name in ("offline", "online")
    ]
    times = [[seconds(argv, root) for argv in commands] for _ in range(ROUNDS)]
    bare, offline, online = map(statistics.median, zip(*times, strict=True))
    print(f"run -- true / python3 -c pass: {offline / bare:.1f}; with the network on, {online / bare:.1f}")
    web.serve()
    for scheme, size in (("http", 256), ("https", 12)):
        (web.ROOT / "large").write_bytes(bytes(size << 20))
        fetch = f"curl -sSf -o /dev/null -w '%{{speed_download}}\\n' {scheme}://{web.HOST}/large"
        script = "; ".join([fetch] * ROUNDS)
        proxied = running.run(ONLINE, ["sh", "-c", script], root, "--trust", "--quiet").output
        direct = machine.run(["sh", "-c", script], root).output
        ours, theirs = (statistics.median(map(float, speeds.split())) for speeds in (proxied, direct))
        print(f"{scheme} through the proxy / direct: {ours / theirs:.2f} of {theirs / 1e6:.0f} MB/s")


main()
