"""Installs the Debian package by typing the commands of docs/walkthroughs.md."""

import os
import re
import shutil
from pathlib import Path

from guest import machine, service
from guest.machine import HOME, sh
from support.tailing import wait_until

BLOCKS = re.findall(r"(?s)```sh\n(.*?)```", Path("docs/walkthroughs.md").read_text())
INSTALL, CONFINE, TAIL, AGAIN, CORRELATE, LOOK_BACK = BLOCKS
KEY = f"{HOME}/.ssh/id_ed25519"
PROJECT = HOME / "project"


def package_file(source):
    """Return the .deb that the host built from `source`, which is "checkout" or "release"."""
    (path,) = Path("/mnt", source).glob("fencekernel_*_all.deb")
    return path


def apt(*words):
    return sh("apt-get", "-y", *words, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"}).stdout


def typed(block):
    done = machine.run(["bash", "-ec", block], HOME)
    assert done.returncode == 0, f"{done.output}\n{service.said()}"
    return done.output


def prepare_to_install():
    assert shutil.which("fencekernel") is None
    Path("/etc/sudoers.d/agent").write_text("agent ALL=(ALL) NOPASSWD: ALL\n")
    machine.write_files(HOME, {".ssh/id_ed25519": "placeholder\n"})
    shutil.copy(package_file("checkout"), HOME)


def install_and_confine():
    """Install the package and the profile `my-agent`, and let the service record one session."""
    prepare_to_install()
    typed(INSTALL)
    typed(CONFINE)
    # The first session may have begun before the service took up the new profile.
    wait_until(lambda: "my-agent" in service.show("StatusText"), service.said)
    typed(AGAIN)
    service.wait_for_recordings()


def pry(name):
    """Try a key of this name under the walk-through's profile, and return the journal's finding."""
    machine.write_files(HOME / ".ssh", {name: "placeholder\n"})
    assert machine.run(["/bin/sh", "-c", f"cat ~/.ssh/{name}"], PROJECT, "my-agent").returncode == 1
    return service.wait_for("finding", resource=f"{HOME}/.ssh/{name}")
