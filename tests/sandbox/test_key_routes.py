"""The proxy's swap of a stand-in for the real key, against a TLS server on this test's own loopback port."""

import socket
import ssl
import subprocess
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fencekernel.policy.manifest import parse_manifest
from fencekernel.policy.options import ManifestOptions, ResolveOptions
from fencekernel.policy.resolve import resolve
from fencekernel.run.keys import keys_to_keep, with_stand_ins
from fencekernel.sandbox.environment import callers_variables
from fencekernel.sandbox.proxy.dial import Dialler, Upstreams
from fencekernel.sandbox.proxy.exchange import Exchange
from fencekernel.sandbox.proxy.services import KeyRoute, KeyScrubber

REAL, STAND_IN = "real-placeholder-key", "stand-in"
HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "site.pem"
    words = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=x -addext subjectAltName=DNS:example.com"
    subprocess.run(
        [*words.split(), "-keyout", path.with_suffix(".key"), "-out", path], check=True, capture_output=True
    )
    return path


@pytest.fixture
def api(certificate, monkeypatch):
    origin, door = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
    port, real = origin.getsockname()[1], socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda _, *more, **options: real("127.0.0.1", *more, **options)
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))
    network = (
        f'{{enabled: true, domains: ["example.com:{port}", "example.org:{port}"], addresses: [127.0.0.1]}}'
    )
    manifest = parse_manifest(f"name: m\ncapabilities: {{network: {network}}}", "m")
    policy = resolve(manifest, ResolveOptions("/w", None, trust=True, local=False))

    def start(request, host="example.com"):
        route = KeyRoute(
            "api", f"https://{host}:{port}/v1", {STAND_IN: REAL}, "X-Own", certificate.read_text()
        )
        client = socket.create_connection(door.getsockname(), 20)
        exchange = Exchange(door.accept()[0], Dialler(policy, Upstreams()), print, [route])
        threading.Thread(target=exchange.serve, daemon=True).start()
        client.sendall(request + b"\r\nHost: other.example.net\r\n\r\n")
        return client

    def accept():
        origin.settimeout(20)
        return context.wrap_socket(origin.accept()[0], server_side=True)

    with origin, door:
        yield SimpleNamespace(start=start, accept=accept, port=port)


def rest(link):
    return b"".join(iter(lambda: link.recv(1 << 16), b""))


@pytest.mark.parametrize(
    "header", [b"x-api-key: %s", b"Authorization: Bearer %s", b"x-goog-api-key: %s", b"X-Own: %s"]
)
def test_the_key_goes_only_in_its_header_and_the_answer_streams_without_it(api, header):
    client = api.start(b"GET /api/models?a=stand-in HTTP/1.1\r\nX-Echo: stand-in\r\n" + header % b"stand-in")
    with api.accept() as server:
        received = server.recv(1 << 16)
        assert received.startswith(
            b"GET /v1/models?a=stand-in HTTP/1.1\r\nHost: example.com:%d\r\n" % api.port
        )
        assert header % REAL.encode() in received and received.count(REAL.encode()) == 1
        server.sendall(HEAD + b"X-Key: %s\r\n\r\n5\r\nfirst\r\n" % REAL.encode())
        answer = b""
        while b"first" not in answer:
            answer += client.recv(1 << 16)
        server.sendall(b"5\r\nreal-\r\nf\r\nplaceholder-key\r\n0\r\n\r\n")
        answer += rest(client)
    assert answer.count(b"stand-in") == 2 and b"placeholder" not in answer and answer.endswith(b"0\r\n\r\n")


def test_a_server_with_another_names_certificate_gets_nothing(api):
    client = api.start(b"GET /api/ HTTP/1.1\r\nx-api-key: stand-in", host="example.org")
    with pytest.raises(ssl.SSLError):
        api.accept()
    assert b"502" in (answer := rest(client)) and b"certificate is not valid" in answer


@pytest.mark.parametrize(
    ("line", "status"),
    [
        (b"GET /other/a HTTP/1.1", b"403"),
        (b"GET /api/../admin HTTP/1.1", b"403"),
        (b"TRACE /api/ HTTP/1.1", b"403"),
        (b"GET /api/a HTTP/1.1\r\nUpgrade: websocket", b"426"),
    ],
)
def test_what_could_misuse_the_key_is_not_forwarded(api, line, status):
    assert rest(api.start(line)).split()[1] == status


@given(st.lists(st.sampled_from([REAL, "real-", "r", "key", " "])).map("".join), st.integers(1, 30))
def test_a_key_is_replaced_wherever_the_answer_is_split(text, step):
    scrubber, data = KeyScrubber({STAND_IN: REAL}), text.encode()
    passed = b"".join(scrubber.piece(data[at : at + step]) for at in range(0, len(data), step))
    assert passed + scrubber.held == text.replace(REAL, STAND_IN).encode()


def variables_inside(tmp_path, environ, runtimes="[]", domains="[none.invalid]", *, is_passed=True, **plan):
    text = f"name: m\nruntimes: {runtimes}\ncapabilities: {{network: {{enabled: true, domains: {domains}}}}}"
    manifest, warnings = parse_manifest(text, "m"), []
    policy = resolve(manifest, ResolveOptions("/w", str(tmp_path), local=False))
    usual = {
        "client": object(),
        "real_keys": False,
        "variables": {},
        "argv": ["x"],
        "options": ManifestOptions(),
    }
    passed = environ if is_passed else {}
    kept = keys_to_keep(
        SimpleNamespace(manifest=manifest, environ=environ, **usual | plan), policy, passed, warnings.append
    )
    return with_stand_ins(passed, kept, "http://proxy"), warnings


@pytest.mark.parametrize("client", [None, object()], ids=["sudo", "launcher"])
@pytest.mark.parametrize(
    ("runtime", "key", "url"),
    [
        ("claude-code", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"),
        ("codex", "CODEX_API_KEY", "OPENAI_BASE_URL"),
        ("gemini", "GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL"),
    ],
)
def test_an_agent_gets_a_stand_in_under_every_name(tmp_path, client, runtime, key, url):
    inside, warnings = variables_inside(tmp_path, {key: REAL, "COPY": REAL}, f"[{runtime}]", client=client)
    assert (REAL in str(inside), inside[url].startswith("http://proxy/"), warnings) == (False, True, [])
    assert variables_inside(tmp_path, {key: REAL}, f"[{runtime}]", client=client, real_keys=True)[0] == {
        key: REAL
    }


def test_another_program_can_use_a_key_only_where_its_host_is_named(tmp_path):
    environ = {"OPENAI_API_KEY": REAL}
    assert variables_inside(tmp_path, environ, domains="[]", is_passed=False)[0] == {}
    assert (
        "stand-in"
        in variables_inside(tmp_path, environ, domains="[api.openai.com]", is_passed=False)[0][
            "OPENAI_API_KEY"
        ]
    )
    assert variables_inside(tmp_path, environ, domains="[api.openai.com]", client=None)[0] == environ


def test_the_user_is_told_when_a_key_cannot_stay_outside(tmp_path):
    environ = {"ANTHROPIC_API_KEY": REAL, "ANTHROPIC_BASE_URL": "http://example.com"}
    inside, (warning,) = variables_inside(tmp_path, environ, "[claude-code]")
    assert inside == environ and "not an https URL" in warning
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text('openai_base_url = "https://example.com"')
    inside, (warning,) = variables_inside(tmp_path, {"CODEX_API_KEY": REAL}, "[codex]")
    assert inside == {"CODEX_API_KEY": REAL} and "config.toml" in warning


def test_a_callers_variables_pass_but_for_secrets_and_the_hosts_sockets():
    ordinary = dict.fromkeys(
        ("EDITOR", "GIT_AUTHOR_NAME", "MAX_TOKENS", "KEYBOARD", "TOKENIZERS_PARALLELISM"), "value"
    )
    ordinary |= {"TOKEN_FILE": "/srv/a", "OLDPWD": "/srv", "DATABASE_URL": "postgres://localhost/a"}
    names = ("GITHUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "STRIPE_KEY", "DISPLAY", "HTTPS_PROXY")
    withheld = dict.fromkeys(names, "value") | {"DB": "postgres://sam:placeholder@example.com/a"}
    assert callers_variables(ordinary | withheld) == ordinary


@pytest.mark.parametrize(
    ("words", "is_real"),
    [
        (["exec", "set base_url = x in settings.py"], False),
        (["exec", "-c", "model=x", "base_url=x"], False),
        (["-c", 'model_providers.own.base_url="https://example.com"'], True),
        (["--config=openai_base_url=https://example.com"], True),
    ],
)
def test_only_an_option_and_no_prompt_makes_an_agent_get_the_real_key(tmp_path, words, is_real):
    inside, _ = variables_inside(tmp_path, {"CODEX_API_KEY": REAL}, "[codex]", argv=["codex", *words])
    assert (inside["CODEX_API_KEY"] == REAL) == is_real
