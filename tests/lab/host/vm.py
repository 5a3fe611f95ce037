"""Boots a throw-away guest on a copy of the checkout, and runs one shell job in it as root."""

import os
import subprocess
import sys
import tarfile
import threading
import time

from host import image
from host.checkout import CHECKOUT, LabError

# Setting this stops the guests of every thread.
stopping = threading.Event()
_COPIED = ("fencekernel", "profiles", "rules", "samples", "tests", "docs", "pyproject.toml", "action.yml")

# A job may `touch /mnt/reboot` to be run once more, after a reboot, with /mnt/rebooted in its place.
_JOB = """\
exec >>/mnt/output.log 2>&1
export HOME=/root LANG=C.UTF-8 PYTHONUNBUFFERED=1 PATH=/usr/local/bin:/usr/sbin:/usr/bin
if [ ! -e /mnt/rebooted ]; then
    mkdir -p /opt/fencekernel /opt/agents
    tar -xf /mnt/checkout.tar -C /opt/fencekernel --no-same-owner
    chmod -R a+rX /opt/fencekernel
    {install}
fi
[ -b /dev/vdb ] && mount -o ro /dev/vdb /opt/agents
cd /opt/fencekernel
echo "guest: Debian $(cat /etc/debian_version), Linux $(uname -r)"
( {commands} )
echo $? > /mnt/status
if [ -e /mnt/reboot ]; then mv /mnt/reboot /mnt/rebooted; sync; exec systemctl reboot; fi
sync
exec systemctl poweroff --force --force
"""
_FROM_CHECKOUT = """\
ln -s /opt/fencekernel/fencekernel /usr/lib/python3/dist-packages/
printf '#!/usr/bin/python3\\nfrom fencekernel.cli import main\\nmain()\\n' > /usr/local/bin/fencekernel
chmod 755 /usr/local/bin/fencekernel
python3 -m compileall -q /opt/fencekernel/fencekernel"""


def _second_disk(suite, with_agents):
    return image.frameworks(suite) if with_agents == "frameworks" else image.agents()


def _qemu(suite, share, with_agents, with_toolchains, counted):
    system = image.system(suite, with_toolchains=with_toolchains)
    # KVM can be present and still hang, so it is used only on request.
    accelerator = "kvm" if os.environ.get("FENCEKERNEL_LAB_KVM") and not counted else "tcg"
    # A guest that outlived a killed lab would write into the next run's folder.
    argv = ["setpriv", "--pdeathsig=KILL"]
    # Emulating `rep movsb` and five levels of page tables is slow, and so is clearing each allocation.
    argv += ["qemu-system-x86_64", "-accel", accelerator, "-cpu", "max,erms=off,la57=off", "-m", "4G"]
    argv += ["-smp", "1" if counted else os.environ.get("FENCEKERNEL_LAB_CPUS", "2")]
    if counted:
        argv += ["-icount", "shift=0,sleep=off"]
    argv += ["-display", "none", "-monitor", "none", "-nic", "none", "-serial", f"file:{share}/console.log"]
    argv += ["-kernel", f"{system}/kernel", "-initrd", f"{system}/initrd"]
    options = "root=/dev/vda rw console=ttyS0 quiet mitigations=off init_on_alloc=0 fencekernel-lab"
    # QEMU translates libraries anew at each random address, which makes an exec four times slower.
    options += " norandmaps"
    if suite == image.BACKPORTS:
        options += " sysctl.kernel.apparmor_restrict_unprivileged_unconfined=1"
    argv += ["-append", options]
    argv += ["-drive", f"file={system}/disk.img,format=raw,if=virtio,snapshot=on"]
    argv += ["-virtfs", f"local,path={share},mount_tag=share,security_model=none"]
    if with_agents:
        argv += ["-drive", f"file={_second_disk(suite, with_agents)},format=raw,if=virtio,readonly=on"]
    return argv


def build_images(suite, *, with_agents, with_toolchains):
    image.system(suite, with_toolchains=with_toolchains)
    if with_agents:
        _second_disk(suite, with_agents)


def copy_checkout(share):
    with tarfile.open(share / "checkout.tar", "w") as archive:
        for name in _COPIED:
            archive.add(
                CHECKOUT / name, name, filter=lambda entry: None if "__pycache__" in entry.name else entry
            )


def run(
    suite,
    share,
    commands,
    *,
    with_agents=False,
    with_toolchains=False,
    installed=True,
    minutes=25,
    echo=True,
    counted=False,
):
    """Return the job's exit status. Call `copy_checkout` first.

    The guest sees the folder `share` as /mnt, and has no network. With `counted`, its clock advances by a
    nanosecond for each instruction.
    """
    (share / "job.sh").write_text(_JOB.format(commands=commands, install=_FROM_CHECKOUT if installed else ""))
    (share / "output.log").touch()
    argv = _qemu(suite, share, with_agents, with_toolchains, counted)
    deadline = time.monotonic() + minutes * 60
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL) as qemu, open(share / "output.log", "rb") as output:
        try:
            while qemu.poll() is None and time.monotonic() < deadline and not stopping.wait(1):
                if echo:
                    sys.stdout.buffer.write(output.read())
                    sys.stdout.flush()
        finally:
            was_running = qemu.poll() is None
            qemu.kill()
    if stopping.is_set():
        raise KeyboardInterrupt
    status = share / "status"
    if was_running or not status.exists():
        console = share / "console.log"
        if console.exists():
            print(console.read_text(errors="replace")[-3000:], file=sys.stderr)
        raise LabError(f"the guest did not finish its job{f' in {minutes} minutes' if was_running else ''}")
    return int(status.read_text())
