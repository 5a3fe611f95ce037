"""A web site inside the guest, on a documentation address, with something for curl, pip, npm and git."""

import io
import json
import socket
import ssl
import tarfile
import threading
import zipfile
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from guest import machine
from guest.machine import sh

HOST, ADDRESS, OTHER_ADDRESS = "files.example.com", "192.0.2.90", "192.0.2.91"
LOOK_ALIKES = ("xfiles.example.com", "files.example.com.example.net")
# It is under the allowed domain, and leads to an address that no manifest here trusts.
INWARD = f"inner.{HOST}"
ROOT = Path("/srv/site")
CERTIFICATE = Path("/usr/local/share/ca-certificates/lab.crt")
TRUST = dict.fromkeys(("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE"), str(CERTIFICATE))
seen = []


class _Handler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        seen.append((self.headers["Host"] if hasattr(self, "headers") else None, getattr(self, "path", None)))

    def copyfile(self, source, _):
        self.connection.sendfile(source)


def _publish():
    machine.sh("rm", "-rf", ROOT, "/srv/origin")
    machine.write_files(
        ROOT,
        {"hello.txt": "hello\n", "simple/greet/index.html": '<a href="/greet-1.0-py3-none-any.whl">w</a>'},
    )
    with zipfile.ZipFile(ROOT / "greet-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greet.py", "WORD = 'hello'\n")
        wheel.writestr("greet-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greet\nVersion: 1.0\n")
        wheel.writestr(
            "greet-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("greet-1.0.dist-info/RECORD", "")
    package = {"name": "greet", "version": "1.0.0"}
    with tarfile.open(ROOT / "greet.tgz", "w:gz") as archive:
        entry = tarfile.TarInfo("package/package.json")
        entry.size = len(text := json.dumps(package).encode())
        archive.addfile(entry, io.BytesIO(text))
    versions = {"1.0.0": package | {"dist": {"tarball": f"https://{HOST}/greet.tgz"}}}
    (ROOT / "greet").write_text(
        json.dumps({"name": "greet", "dist-tags": {"latest": "1.0.0"}, "versions": versions})
    )
    origin = machine.make_repository("/srv/origin", {"README": "hello\n"})
    machine.run(["sh", "-c", f"git update-server-info && cp -r .git {ROOT}/repo.git"], origin)


def with_tls(listener):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(CERTIFICATE, "/run/lab.key")
    return context.wrap_socket(listener, server_side=True, do_handshake_on_connect=False)


@cache
def serve():
    """Return the list of (Host, path) that it has been asked for."""
    _publish()
    names = ",".join(f"DNS:{name}" for name in (HOST, INWARD, *LOOK_ALIKES))
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "/run/lab.key"]
    sh(
        "openssl",
        "req",
        "-x509",
        *key,
        "-subj",
        f"/CN={HOST}",
        "-addext",
        f"subjectAltName={names}",
        # uv's TLS library refuses a server whose certificate is an authority's.
        "-addext",
        "basicConstraints=critical,CA:FALSE",
        "-out",
        CERTIFICATE,
    )
    with open("/etc/ssl/certs/ca-certificates.crt", "a") as bundle, open("/etc/hosts", "a") as hosts:
        bundle.write(CERTIFICATE.read_text())
        hosts.write(f"{ADDRESS} {HOST} {' '.join(LOOK_ALIKES)}\n{OTHER_ADDRESS} {INWARD}\n")
    for address in (ADDRESS, OTHER_ADDRESS):
        sh("ip", "address", "replace", address, "dev", "lo")
        for port in (80, 443):
            server = ThreadingHTTPServer((address, port), partial(_Handler, directory=ROOT))
            if port == 443:
                server.socket = with_tls(server.socket)
            threading.Thread(target=server.serve_forever, daemon=True).start()
    return seen


def echo_port():
    """A service on the host's loopback that does not speak HTTP."""
    door = socket.create_server(("127.0.0.1", 0))

    def answer():
        while True:
            with door.accept()[0] as link:
                link.sendall(link.recv(100).upper())

    threading.Thread(target=answer, daemon=True).start()
    return door.getsockname()[1]
