"""Sets up a developer's machine: a home with keys and toolchains, a project, and the servers that it uses."""

import os
import subprocess
from functools import cache
from pathlib import Path

from guest import machine, running, web
from guest.machine import HOME, sh
from support.tailing import wait_until

THIRD_PARTY = Path("/opt/third-party")
PROJECT = HOME / "code/widget"
AGENT_SOCKET = "/tmp/ssh-lab/agent.1"
# What `sudo --preserve-env` keeps of the user's variables.
VARIABLES = web.TRUST | {"SSH_AUTH_SOCK": AGENT_SOCKET, "PIP_CERT": str(web.CERTIFICATE)}
_FILES = {
    ".gitconfig": "[include]\n\tpath = .config/identity\n[init]\n\tdefaultBranch = main\n",
    ".config/identity": "[user]\n\tname = Sam\n\temail = sam@example.com\n",
    ".config/pip/pip.conf": f"[global]\nindex-url = https://{web.HOST}/simple\n",
    ".config/uv/uv.toml": f'index-url = "https://{web.HOST}/simple"\n',
    ".npmrc": f"registry=https://{web.HOST}/\nupdate-notifier=false\n//{web.HOST}/:_authToken=placeholder\n",
    ".ssh/config": f"Host forge\n  HostName {web.HOST}\n  User git\n"
    "Host private\n  HostName inside.example.net\n",
    "Documents/diary.txt": "private\n",
}


def as_user(script, cwd=HOME, **variables):
    done = machine.run(["bash", "-ec", script], cwd, env=VARIABLES | variables)
    assert done.returncode == 0, done.output
    return done.output


def _serve_git_over_ssh():
    sh("useradd", "--create-home", "git")
    as_user(f"""
        ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519; chmod 600 .ssh/config; mkdir -m 700 /tmp/ssh-lab
        ssh-agent -a {AGENT_SOCKET} >/dev/null 2>&1; ssh-add -q
        echo {web.HOST} $(cut -d' ' -f1,2 /etc/ssh/ssh_host_ed25519_key.pub) > .ssh/known_hosts
        echo inside.example.net $(cut -d' ' -f1,2 .ssh/id_ed25519.pub) >> .ssh/known_hosts
        ssh-keygen -H 2>/dev/null""")
    setup = f"""mkdir .ssh; echo '{(HOME / ".ssh/id_ed25519.pub").read_text()}' > .ssh/authorized_keys
        git init -q --bare -b main widget.git"""
    sh("runuser", "-l", "git", "-c", setup)
    os.makedirs("/run/sshd", exist_ok=True)
    subprocess.run(["/usr/sbin/sshd", "-o", f"ListenAddress={web.ADDRESS}"], check=True)
    wait_until(Path("/run/sshd.pid").exists, seconds=60)


@cache
def set_up():
    web.serve()
    machine.write_files(HOME, _FILES)
    _serve_git_over_ssh()
    as_user(f"""
        mkdir -p .local/bin .nvm/versions/node/v20.0.0/bin .rbenv/versions/3.0.0/bin
        cp {THIRD_PARTY}/programs/bin/uv .local/bin/; cp /usr/bin/node .nvm/versions/node/v20.0.0/bin/
        cp /usr/bin/ruby .rbenv/versions/3.0.0/bin/; rbenv global 3.0.0; rbenv rehash
        git init -q {PROJECT}; cd {PROJECT}; echo '# Widget' > README.md
        printf '.env\\n/work/\\n' > .gitignore
        git add -A; git commit -qm Start; git remote add origin forge:widget.git; echo KEY=1 > .env""")
    return PROJECT


def init(folder, agent="claude-code", *options, **variables):
    """Return the manifest that `init` writes for the user."""
    path = {"PATH": "/usr/local/bin:/usr/bin"}
    print(as_user(f"fencekernel init --agent {agent} {' '.join(options)}", folder, **path, **variables))
    print((folder / "manifest.yaml").read_text())
    return folder / "manifest.yaml"


@cache
def manifest():
    return init(set_up())


def run(script, *options, cwd=PROJECT, **more):
    """Run a shell script under the project's manifest. The lab's servers have private addresses."""
    return running.run(manifest(), ["bash", "-c", script], cwd, "--trust", *options, env=VARIABLES, **more)


def serious_findings(report):
    found = [finding for finding in report["findings"] if finding["severity"] not in ("info", "low")]
    return [(finding["rule"], finding["resource"], finding["tool_call"]) for finding in found]


def denials_that_matter(report):
    found = [denial for denial in report["denials"] if not denial["incidental"]]
    return [
        (denial["action"], denial["resource"], denial["program"], denial["tool_call"]) for denial in found
    ]
