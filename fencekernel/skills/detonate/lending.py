"""Lends folders of the host to a detonation, read-only: a venv, node_modules, or an agent's installation."""

import os
import shlex
from contextlib import suppress
from typing import NamedTuple

from fencekernel.model.errors import InputError
from fencekernel.model.paths import is_within
from fencekernel.system.files import read_head

LENT = "/run/lent"
AGENT_MODULES = f"{LENT}/agent/node_modules"
# What a skill sees of the host as it is.
VISIBLE = ("/usr", "/opt", "/bin")
_MAX_PROGRAMS = 2000
# The package that provides a module, where their names differ.
_PACKAGES = {
    "PIL": "pillow", "bs4": "beautifulsoup4", "cv2": "opencv-python-headless", "dateutil": "python-dateutil",
    "docx": "python-docx", "dotenv": "python-dotenv", "fitz": "pymupdf", "jwt": "pyjwt",
    "pptx": "python-pptx", "sklearn": "scikit-learn", "yaml": "pyyaml",
}  # fmt: skip


class Loan(NamedTuple):
    """A path of the host, where it appears in the sandbox, and the programs in it that go on the PATH."""

    source: str
    target: str
    # By name, the command that starts each.
    programs: dict[str, list[str]]

    @property
    def is_node_modules(self) -> bool:
        return self.target.endswith("/node_modules")


def is_visible(path: str) -> bool:
    return any(is_within(path, folder) for folder in VISIBLE)


def _names_in(folder: str) -> list[str]:
    with suppress(OSError):
        return sorted(os.listdir(folder))[:_MAX_PROGRAMS]
    return []


def _venv(source: str, target: str, given: str) -> Loan:
    python = os.path.realpath(f"{source}/bin/python3")
    if not (is_visible(python) or is_within(python, os.path.realpath(source))):
        hint = "make it with /usr/bin/python3 -m venv, since a skill sees no home"
        raise InputError(f"its Python is {python}, which is not the system's", source=given, hint=hint)
    programs = {}
    for name in _names_in(f"{source}/bin"):
        # A script's #! line has the venv's old place.
        is_script = b"python" in read_head(f"{source}/bin/{name}", 256).partition(b"\n")[0][
            :256
        ] and not name.startswith("python")
        if os.access(f"{source}/bin/{name}", os.X_OK):
            programs[name] = [*([f"{target}/bin/python3"] if is_script else []), f"{target}/bin/{name}"]
    return Loan(source, target, programs)


def environment_loans(given: tuple[str, ...]) -> list[Loan]:
    """Return a loan for each --with."""
    loans = []
    for number, path in enumerate(given):
        # Links are left for `open_named`, which refuses one that another user has planted.
        source, target = os.path.abspath(path), f"{LENT}/{number}"
        modules = source if os.path.basename(source) == "node_modules" else f"{source}/node_modules"
        if os.path.isfile(f"{source}/pyvenv.cfg"):
            loans.append(_venv(source, target, path))
        elif os.path.isdir(modules) and not os.path.islink(modules):
            programs = {name: [f"{target}/node_modules/.bin/{name}"] for name in _names_in(f"{modules}/.bin")}
            loans.append(Loan(modules, f"{target}/node_modules", programs))
        else:
            raise InputError("is not a venv or a node_modules folder", source=path, hint="check --with")
        if not os.stat(loans[-1].source).st_mode & 0o001:
            raise InputError(
                "cannot be read by the skill's user", source=path, hint=f"chmod -R o+rX {shlex.quote(path)}"
            )
    return loans


def preparation(modules: list[str], packages: list[str]) -> str:
    """Return the command that installs some libraries under confinement, and the option that lends them."""
    steps, options = [], []
    if modules:
        names = shlex.join(_PACKAGES.get(name, name) for name in modules)
        steps, options = (
            [f"/usr/bin/python3 -m venv env && env/bin/pip install {names}"],
            ["--with libraries/env"],
        )
    if packages:
        steps.append(f"npm install --prefix . {shlex.join(packages)}")
        options.append("--with libraries/node_modules")
    command = (
        f"(mkdir -p libraries && cd libraries && fencekernel run -- sh -c {shlex.quote(' && '.join(steps))})"
    )
    return f"check these names, install them under confinement with {command}, and add {' '.join(options)}"
