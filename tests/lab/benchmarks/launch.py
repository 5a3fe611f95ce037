"""Measures the throughput of `run`'s proxy, for `make lab-bench ARGS=run`."""

import statistics

from guest import machine, running, web

ROUNDS = 5
ONLINE = f"""\
name: bench
runtimes: [shell]
capabilities:
  process: {{execute: [curl]}}
  network: {{enabled: true, domains: [{web.HOST}], addresses: [{web.ADDRESS}]}}
"""


def main():
    machine.keep_every_record()
    root = running.fresh("bench", {})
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
