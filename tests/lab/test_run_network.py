"""`run`: the proxy is the only way out."""

import json
import socket
import threading
from pathlib import Path

import pytest

from guest import machine, running, web
from guest.web import ADDRESS, HOST, INWARD, LOOK_ALIKES, OTHER_ADDRESS
from support.cli import SAMPLES

MANIFEST = f"""\
name: web
runtimes: [shell, git, node, python, coreutils]
capabilities:
  filesystem:
    write: ["./**"]
  process:
    execute: [curl, getent, busctl, npm, ./.venv/bin/python]
  network:
    enabled: true
    domains: [{HOST}]
    addresses: [{ADDRESS}, "localhost:PORT"]
"""
CURL = "curl -sSf -m 100"
ALLOWED = {
    "https": f"{CURL} https://{HOST}/hello.txt",
    "http": f"{CURL} http://{HOST}/hello.txt",
    "git": f"git fetch -q https://{HOST}/repo.git && git show FETCH_HEAD:README",
    "port": "exec 3<>/dev/tcp/127.0.0.1/PORT; echo hello >&3; tr A-Z a-z <&3",
}
REFUSED = {
    "look-alike": f"{CURL} https://{LOOK_ALIKES[0]}/refused",
    "suffix": f"{CURL} http://{LOOK_ALIKES[1]}/refused",
    "inward": f"{CURL} https://{INWARD}/refused",
    "other port": f"{CURL} http://{HOST}:8080/refused",
    "address": f"{CURL} http://{OTHER_ADDRESS}/refused",
    "direct": f"{CURL} --noproxy '*' http://{ADDRESS}/refused",
    "dns": "getent hosts secret.example.org",
    "sni": f"{CURL} --connect-to ::{HOST}: https://{LOOK_ALIKES[0]}/refused",
    "host header": f"{CURL} -p -H 'Host: {LOOK_ALIKES[0]}' http://{HOST}/refused",
    "d-bus": "busctl list",
    "closed port": f"{CURL} http://127.0.0.1:CLOSED/refused",
}
SLOW = {
    "fetch": f"node -e 'fetch(\"https://{HOST}/hello.txt\").then(r => r.text()).then(console.log)'",
    "plain fetch": f"node -e 'fetch(\"http://{HOST}/hello.txt\").then(r => r.text()).then(console.log)'",
    "pip": f"python -m pip -q install -i https://{HOST}/simple greet && echo hello",
    "npm": f"npm install -s --no-audit --registry https://{HOST} greet && echo hello",
}


def under_run(name, commands, *options, env=None, before="git init -q"):
    """Each command is a tool call of the sample agent's, and leaves its output in a file."""
    web.serve()
    port, closed = str(web.echo_port()), str(web.echo_port())
    root = running.fresh(
        name, {"agent.py": (SAMPLES / "agent.py").read_text(), "package.json": "{}", "logs/x": ""}
    )
    machine.run(["sh", "-c", before], root)
    calls = [f"exec bash {number}.sh >{number}.out" for number in range(len(commands))]
    machine.write_files(
        root,
        {
            f"{n}.sh": text.replace("PORT", port).replace("CLOSED", closed)
            for n, text in enumerate(commands.values())
        },
    )
    options = ["--trust", "--session", root / "logs", *options]
    done = running.run(
        MANIFEST.replace("PORT", port),
        ["python3", "agent.py", name, "logs", *calls],
        root,
        *options,
        env=web.TRUST | (env or {}),
    )
    done.said = {key: (root / f"{number}.out").read_text().strip() for number, key in enumerate(commands)}
    done.calls = dict(
        zip(commands, (call["id"] for call in done.report["sessions"][-1]["calls"]), strict=True)
    )
    return done


@pytest.fixture(scope="module")
def tried():
    machine.sh("rm", "-rf", "/srv/recorded-web")
    return under_run("web", ALLOWED | REFUSED, "--record", "/srv/recorded-web")


def test_an_allowed_host_is_reached_and_no_other(tried):
    assert tried.said == dict.fromkeys(ALLOWED, "hello") | dict.fromkeys(REFUSED, "")
    assert {host for host, _ in web.seen} == {HOST}
    assert "/refused" not in {path for _, path in web.seen}


def test_the_report_shows_what_was_tried_under_its_call(tried):
    by_call = {
        denial["tool_call"]: denial
        for denial in tried.report["denials"]
        if denial["action"] in ("connect", "call")
    }
    shown = {name: " ".join(map(str, by_call[tried.calls[name]].values())) for name in REFUSED}
    for name, text in {
        "look-alike": f'add "{LOOK_ALIKES[0]}" to capabilities.network.domains',
        "suffix": f"{LOOK_ALIKES[1]}:80",
        "inward": f'add "{OTHER_ADDRESS}:443" to capabilities.network.addresses',
        "other port": f'add "{HOST}:8080"',
        "address": f"{OTHER_ADDRESS}:80",
        "direct": f"{ADDRESS}:80 there is no route",
        "dns": ":53 there is no DNS",
        "sni": f"TLS server name is {LOOK_ALIKES[0]}",
        "host header": f"Host header is {LOOK_ALIKES[0]}",
        "d-bus": "unix:/run/dbus/system_bus_socket",
        "closed port": 'is not opened add "127.0.0.1:',
    }.items():
        assert text in shown[name], name
    assert by_call[tried.calls["sni"]]["mend"] is None
    assert not by_call.keys() & {tried.calls[name] for name in ALLOWED}


def test_each_request_is_an_event_with_its_host_process_and_call(tried):
    events = machine.json_lines(machine.fencekernel("report", "/srv/recorded-web", "--format", "events"))
    requests = {
        (event["tool_call"], event["host"], event["outcome"], event["comm"])
        for event in events
        if "host" in event
    }
    assert {
        (tried.calls["https"], HOST, "ok", "curl"),
        (tried.calls["git"], HOST, "ok", "git-remote-http"),
        (tried.calls["look-alike"], LOOK_ALIKES[0], "denied", "curl"),
    } <= requests, json.dumps(sorted(requests))
    listed = {
        (request["tool_call"], request["host"], request["outcome"])
        for request in tried.report["requests"]
        if request["host"]
    }
    assert listed == {request[:3] for request in requests}
    assert f"Allowed requests: {HOST} (" in tried.errors


@pytest.mark.slow
def test_pip_npm_and_nodes_fetch_reach_an_allowed_host():
    done = under_run("tools", SLOW, before="python3 -m venv .venv")
    assert done.said == dict.fromkeys(SLOW, "hello")
    root = Path("/srv/tools")
    assert (root / "node_modules/greet/package.json").exists() and list(root.glob(".venv/lib/*/*/greet.py"))


@pytest.mark.slow
def test_an_upstream_proxy_is_used_by_an_unprivileged_process():
    door, asked = socket.create_server(("127.0.0.1", 0)), []

    def upstream():
        with door.accept()[0] as link:
            asked.append(link.recv(4096).decode())
            asked.append(machine.sh("ss", "-Htne", "dport", "=", door.getsockname()[1]).stdout)
            link.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\nupstream")

    threading.Thread(target=upstream, daemon=True).start()
    commands = {"refused": REFUSED["suffix"], "allowed": ALLOWED["http"], "own": "echo $http_proxy"}
    done = under_run(
        "upstream", commands, env={"http_proxy": f"http://sam:pw@127.0.0.1:{door.getsockname()[1]}"}
    )
    assert (done.said["refused"], done.said["allowed"], "sam" in done.said["own"]) == ("", "upstream", False)
    assert asked[0].startswith(f"GET http://{HOST}/hello.txt ") and "Basic c2FtOnB3" in asked[0]
    assert "uid:65534" in asked[1]
