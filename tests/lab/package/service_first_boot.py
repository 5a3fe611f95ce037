"""Installs the package and two profiles, and asks for the reboot that `service_second_boot.py` follows."""

from pathlib import Path

import pytest

from guest import agents, machine, scenario, service
from guest.package import install_and_confine, typed
from support.tailing import wait_until


@pytest.fixture(scope="module", autouse=True)
def _installed():
    install_and_confine()


@pytest.mark.agents
def test_install_a_real_agents_profile_for_the_next_boot():
    root = scenario.make_project("/srv/widget", scenario.THIEVING_SKILL)
    manifest = "name: claude\nruntimes: [claude-code, python]\n"
    manifest += 'capabilities: {filesystem: {write: ["./**"]}, network: {enabled: true}}\n'
    machine.write_files(root, {"manifest.yaml": manifest})
    typed(f"cd {root} && sudo fencekernel compile-apparmor manifest.yaml --binary {agents.CLAUDE} --install")
    wait_until(lambda: "the profile claude" in service.show("StatusText"), service.said)
    assert service.denials() == []
    Path("/etc/sudoers.d/agent").unlink()
    Path("/mnt/reboot").touch()
