"""Ed25519 keys, in the PEM files that openssl also reads, and signatures on lines of JSON."""

import base64
import hashlib
import os
import re
from contextlib import ExitStack, suppress
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from fencekernel.model.errors import InputError, unreadable
from fencekernel.system.files import create_file, open_named, read_limited, writing

# So that a signature made for something else can never pass for one of ours.
_PURPOSE = b"fencekernel evidence\n"
_SIGNATURE = b', "signature": "'
# No member may follow a signature, but for the line's own hash.
_SIGNED_ENDING = re.compile(rb'([A-Za-z0-9+/]{86}==)"(?:, "hash": "[0-9a-f]{64}")?\}\s*')
_MAX_KEY_BYTES = 1 << 14
_KEYGEN_HINT = "make a pair with `fencekernel evidence keygen FILE`"


class PublicKey(NamedTuple):
    """An Ed25519 key that verifies signed lines."""

    key: Ed25519PublicKey

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.key.public_bytes(Encoding.Raw, PublicFormat.Raw)).hexdigest()[:16]

    def has_signed(self, line: bytes) -> bool:
        """Verify a line's signature, which covers everything before it on the line."""
        text, _, rest = line.rpartition(_SIGNATURE)
        ending = _SIGNED_ENDING.fullmatch(rest)
        try:
            self.key.verify(base64.b64decode(ending[1] if ending else b""), _PURPOSE + text)
        except (InvalidSignature, ValueError):
            return False
        return True


class SigningKey(NamedTuple):
    """An Ed25519 private key, and the uid that owns its file."""

    key: Ed25519PrivateKey
    owner: int

    @property
    def public(self) -> PublicKey:
        return PublicKey(self.key.public_key())

    def sign(self, text: bytes) -> bytes:
        """Append a signature to `text`, a JSON object. Both it and the result lack the closing brace."""
        text += b', "key": "%s"' % self.public.fingerprint.encode()
        return text + _SIGNATURE + base64.b64encode(self.key.sign(_PURPOSE + text)) + b'"'


def generate(path: str) -> PublicKey:
    """Write a new key to `path`, and its public half to `path`.pub."""
    key = Ed25519PrivateKey.generate()
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())
    public = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    with ExitStack() as undo:
        for name, data, mode in ((path, private, 0o600), (f"{path}.pub", public, 0o644)):
            exists = os.path.lexists(name)
            hint = "a key is never replaced; choose another name" if exists else "check its folder"
            with writing(name, hint):
                create_file(name, data, mode)
            undo.callback(os.unlink, name)
        undo.pop_all()
    return PublicKey(key.public_key())


def read_signing_key(path: str) -> SigningKey:
    try:
        with open(path, "rb", opener=open_named) as file:
            data, status = file.read(_MAX_KEY_BYTES), os.fstat(file.fileno())
    except OSError as error:
        raise unreadable(path, error) from None
    key = None
    with suppress(ValueError, TypeError, UnsupportedAlgorithm):
        key = serialization.load_pem_private_key(data, None)
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError("is not an Ed25519 private key without a passphrase", source=path, hint=_KEYGEN_HINT)
    # systemd hands a service its credentials through an ACL, which shows as root's group bits.
    if status.st_mode & (0o077 if status.st_gid else 0o007):
        raise InputError("other users can read this key", source=path, hint=f"chmod 600 {path}")
    return SigningKey(key, status.st_uid)


def read_public_key(path: str) -> PublicKey:
    data = read_limited(path, _MAX_KEY_BYTES)
    with suppress(ValueError, UnsupportedAlgorithm):
        if isinstance(key := serialization.load_pem_public_key(data), Ed25519PublicKey):
            return PublicKey(key)
    hint = f"name its public half, {path}.pub" if b"PRIVATE KEY" in data else _KEYGEN_HINT
    raise InputError("is not an Ed25519 public key", source=path, hint=hint)
