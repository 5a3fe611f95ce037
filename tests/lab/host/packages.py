"""Builds the Debian packages that a guest installs, and keeps them until their sources change."""

import hashlib
import io
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from host.checkout import CHECKOUT, OUTPUT, LabError, git, locked

# The last release. The part `upgrade` starts from its package.
RELEASE_COMMIT = "29a60b7"
_CACHE = OUTPUT / "packages"


def _checkout_archive():
    """Return a tar archive of the files that git does not ignore, without the tests."""
    listed = git("ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", ":!tests")
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name in sorted(listed.decode().split("\0")):
            if (CHECKOUT / name).is_file():
                archive.add(CHECKOUT / name, name)
    return buffer.getvalue()


def _build(source, archive, folder):
    print(f"lab: building the package of the {source}", flush=True)
    # Building in a copy leaves build/deb to `make deb`, which may be running too.
    with tempfile.TemporaryDirectory(dir=_CACHE) as temporary:
        subprocess.run(["tar", "-x", "-C", temporary], input=archive, check=True)
        if subprocess.run([f"{temporary}/packaging/build"], stdin=subprocess.DEVNULL).returncode:
            raise LabError(f"cannot build the package of the {source}")
        (package,) = Path(temporary).glob("fencekernel_*_all.deb")
        folder.mkdir(exist_ok=True)
        package.rename(folder / package.name)


def copy_package(source, share):
    """Put the .deb of `source`, which is "checkout" or "release", in a folder of that name under `share`."""
    archive = git("archive", RELEASE_COMMIT) if source == "release" else _checkout_archive()
    folder = _CACHE / f"{source}-{hashlib.sha256(archive).hexdigest()[:12]}"
    with locked(_CACHE / "lock"):
        if not any(folder.glob("*.deb")):
            for stale in _CACHE.glob(f"{source}-*"):
                shutil.rmtree(stale)
            _build(source, archive, folder)
        shutil.copytree(folder, share / source)
