"""Lists what a developer's machine adds to the lab's system: toolchains, and other people's projects."""

import shutil
import subprocess
import sys

PACKAGES = [
    "build-essential", "cmake", "pkg-config", "python3-dev", "python3-pip", "python3-setuptools",
    "golang-go", "cargo", "default-jdk-headless", "ruby", "ruby-dev", "rbenv", "zsh", "openssh-server",
    "redis-server", "postgresql", "sqlite3", "jq", "less", "librust-itoa-dev",
]  # fmt: skip
# mmdebstrap runs these with the new system's root as $1.
HOOKS = [
    """chroot "$1" systemctl --quiet disable ssh redis-server postgresql""",
    # A C project, as Debian's source package.
    """chroot "$1" sh -ec 'mkdir -p /opt/third-party/c; cd /opt/third-party/c
    sed -n "1s/^deb /deb-src /p" /etc/apt/sources.list > /etc/apt/sources.list.d/source.list
    apt-get -qq update; apt-get -qq source zlib; mv zlib-* zlib; rm /etc/apt/sources.list.d/source.list'""",
    # Under emulation, compiling Go's standard library would take most of a part's time.
    """chroot "$1" sh -ec 'cd "$(mktemp -d)"; export HOME=$PWD GOCACHE=/opt/third-party/go-build
    printf "package a\\nimport \\"testing\\"\\nfunc TestA(t *testing.T) {}\\n" > a_test.go
    go mod init example.com/a; go test; chmod -R a+rX $GOCACHE'""",
]
SOURCE_DISTRIBUTIONS = ["click==8.1.7", "MarkupSafe==2.1.5"]
PROGRAMS = ["uv==0.5.11"]
NPM = ["minimist@1.2.8", "resolve@1.22.8", "tape@5.9.0", "tsx@4.19.2"]
RECIPE = (HOOKS, SOURCE_DISTRIBUTIONS, PROGRAMS, NPM)


def add_downloads(folder, venv):
    """Put the projects and programs from PyPI and npm in `folder`."""
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    pip = [venv / "bin/pip", "--quiet", "--disable-pip-version-check"]
    sources = ["--no-deps", "--no-binary=click,MarkupSafe", f"--dest={folder}/python"]
    for argv in (
        [*pip, "download", *sources, *SOURCE_DISTRIBUTIONS],
        [*pip, "install", "--only-binary=:all:", f"--target={folder}/programs", *PROGRAMS],
        ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", f"--prefix={folder}/node", *NPM],
    ):
        subprocess.run(argv, check=True)
    shutil.rmtree(venv)
