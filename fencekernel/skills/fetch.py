"""Fetches a repository or a package with the user's own git, npm or pip. None of its code is run."""

import glob
import os
import re
import shutil
import subprocess

from fencekernel.model.errors import InputError
from fencekernel.skills.archives import check_size, unpack
from fencekernel.skills.bundle import MAX_DEPTH
from fencekernel.text.display import from_bytes, shorten

TIMEOUT_SECONDS = 600
_GITHUB = re.compile(r"github:([\w.-]+/[\w.-]+)(?:@(.+))?")
_GIT_URL = re.compile(r"((?:https?|ssh|git|file)://[^#\s]+|\w[\w.-]*@\w[\w.-]*:[^#\s]+)(?:#(.+))?")
_REF = re.compile(r"\w[\w./+-]*")
# Only a registry's names: npm would build a folder or a repository, and pip too.
_NPM = re.compile(r"npm:((?:@\w[\w.-]*/)?\w[\w.-]*(?:@[\w.^~+-]+)?)(?<!\.tgz)(?<!\.tar)(?<!\.tar\.gz)")
_PYPI = re.compile(r"pypi:([A-Za-z0-9][\w.-]*?)(?:(?:==|@)(\w[\w.!+-]*))?(?<!\.whl)(?<!\.zip)(?<!\.gz)")
_FORMS = "write github:OWNER/REPO[@REF], URL[#REF], npm:NAME[@VERSION] or pypi:NAME[==VERSION]"


def is_remote(target: str) -> bool:
    is_named = target.startswith(("github:", "npm:", "pypi:")) or _GIT_URL.fullmatch(
        target.removeprefix("git+")
    )
    return bool(is_named) and not os.path.lexists(target)


def _run(
    target: str,
    folder: str,
    *argv: str,
    hint: str = "check the name and your access, and give any commit in full",
) -> str:
    if shutil.which(argv[0]) is None:
        raise InputError(f"{argv[0]} is needed to fetch it", source=target, hint=f"install {argv[0]}")
    try:
        done = subprocess.run(
            argv, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise InputError(
            f"{argv[0]} did not finish in {TIMEOUT_SECONDS} s", source=target, hint=hint
        ) from None
    if done.returncode:
        said = " ".join(line for line in from_bytes(done.stderr).splitlines() if line.strip())
        raise InputError(f"{argv[0]} could not fetch it: {shorten(said, 400)}", source=target, hint=hint)
    return from_bytes(done.stdout)


def _fetch_git(target: str, url: str, ref: str | None, folder: str) -> str:
    if ref and not _REF.fullmatch(ref):
        raise InputError(f"{ref!r} is not a branch, a tag or a commit", source=target, hint=_FORMS)

    def git(*words: str) -> str:
        return _run(
            target, folder, "git", "-c", "core.hooksPath=/dev/null", "-c", "core.autocrlf=false", *words
        )

    git("init", "--quiet", "--template=")
    try:
        git("fetch", "--quiet", "--no-recurse-submodules", "--depth=1", "--", url, ref or "HEAD")
    except InputError as error:
        if "shallow" not in error.message:
            raise
        # A plain web server cannot send part of a history.
        git("fetch", "--quiet", "--no-recurse-submodules", "--", url, ref or "HEAD")
    entries = [line.split(None, 4) for line in git("ls-tree", "-rtlz", "FETCH_HEAD").split("\0")[:-1]]
    if any(entry[-1].count("/") > MAX_DEPTH for entry in entries):
        raise InputError(f"has folders more than {MAX_DEPTH} deep", source=target, hint="name another source")
    check_size(len(entries), sum(int(entry[3]) for entry in entries if entry[3].isdigit()), target)
    # Otherwise the repository's .gitattributes could start one of the user's filters.
    os.makedirs(f"{folder}/.git/info", exist_ok=True)
    with open(f"{folder}/.git/info/attributes", "w") as attributes:
        attributes.write("* -filter -text -ident\n")
    git("checkout", "--quiet", "--no-recurse-submodules", "FETCH_HEAD")
    return git("rev-parse", "HEAD").strip()


def _unpack_download(downloads: str, folder: str, target: str) -> str:
    found = glob.glob("*.tgz", root_dir=downloads) + glob.glob("*.whl", root_dir=downloads)
    if len(found) != 1:
        raise InputError("no single package was downloaded", source=target, hint=_FORMS)
    with open(f"{downloads}/{found[0]}", "rb") as file:
        unpack(file, folder, target, is_tar=found[0].endswith(".tgz"))
    return found[0]


def fetch(target: str, folder: str, downloads: str) -> str:
    """Put a remote target's files in `folder`, and return its commit or its package's file name."""
    if found := _GITHUB.fullmatch(target):
        return _fetch_git(target, f"https://github.com/{found[1]}", found[2], folder)
    if found := _GIT_URL.fullmatch(target.removeprefix("git+")):
        return _fetch_git(target, found[1], found[2], folder)
    if found := _NPM.fullmatch(target):
        # Without a prefix, npm would obey an .npmrc that anyone can put in /tmp.
        _run(
            target,
            downloads,
            "npm",
            "pack",
            "--prefix=.",
            "--ignore-scripts",
            "--loglevel=error",
            "--",
            found[1],
        )
    elif found := _PYPI.fullmatch(target):
        pip = next(([name] for name in ("pip", "pip3") if shutil.which(name)), ["python3", "-m", "pip"])
        wanted = found[1] + (f"=={found[2]}" if found[2] else "")
        # pip would run a source package's setup.py just to learn its name.
        options = "download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest=.", "--", wanted
        _run(
            target,
            downloads,
            *pip,
            *options,
            hint="only wheels are fetched; download another archive, and name it",
        )
    else:
        raise InputError("is not a source that can be fetched", source=target, hint=_FORMS)
    return _unpack_download(downloads, folder, target)
