"""Issues the certificates with which the sinkhole reads TLS."""

import os
import socket
import ssl
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


class Authority:
    """A throwaway certificate authority, which only the detonated skill is told to trust."""

    def __init__(self) -> None:
        self._key, self._sites_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        self.certificate = self._sign("Example CA", self._key, x509.BasicConstraints(True, 0), usage).decode()
        self._context = lru_cache(maxsize=256)(self._new_context)
        # Making one context now imports everything that later ones need, while we are still root.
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
            is_critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, is_critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)

    def _new_context(self, host: str) -> ssl.SSLContext:
        try:
            name: x509.GeneralName = x509.IPAddress(ip_address(host))
        except ValueError:
            name = x509.DNSName(host if host.isascii() and host else "example.com")
        key = self._sites_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # A client that left with tickets unread would reset the connection before we had read it.
        context.num_tickets = 0
        with open(os.memfd_create("chain"), "wb", buffering=0) as file:
            file.write(key + self._sign("site", self._sites_key, x509.SubjectAlternativeName([name])))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context

    def wrap(self, connection: socket.socket, host: str) -> socket.socket:
        return self._context(host).wrap_socket(connection, server_side=True)
