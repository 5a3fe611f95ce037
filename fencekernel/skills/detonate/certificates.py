"""A throwaway authority, which only a detonated skill is told to trust, so that the sinkhole can read TLS."""

import os
import socket
import ssl
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

_PEM = serialization.Encoding.PEM


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


class Authority:
    def __init__(self) -> None:
        self._key, self._sites_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        self.certificate = self._sign("Example CA", self._key, x509.BasicConstraints(True, 0), usage).decode()
        self._context = lru_cache(maxsize=256)(self._new_context)
        # The first one imports all that the rest need.
        self._context("example.com")

    def _sign(self, subject: str, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> bytes:
        now = datetime.now(UTC).replace(tzinfo=None)
        builder = x509.CertificateBuilder(
            _name("Example CA"),
            _name(subject),
            key.public_key(),
            x509.random_serial_number(),
            now - timedelta(1),
            now + timedelta(30),
        )
        identifiers = (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        )
        for extension in (*extensions, *identifiers):
            builder = builder.add_extension(
                extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            )
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)

    def _new_context(self, host: str) -> ssl.SSLContext:
        try:
            name: x509.GeneralName = x509.IPAddress(ip_address(host))
        except ValueError:
            name = x509.DNSName(host if host.isascii() and host else "example.com")
        key = self._sites_key.private_bytes(
            _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # A client that left with tickets unread would reset the connection before we had read it.
        context.num_tickets = 0
        with open(os.memfd_create("chain"), "wb", buffering=0) as file:
            file.write(key + self._sign("site", self._sites_key, x509.SubjectAlternativeName([name])))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context

    def wrap(self, link: socket.socket, host: str) -> socket.socket:
        return self._context(host).wrap_socket(link, server_side=True)
