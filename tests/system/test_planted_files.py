"""Root is given a user's link and a user's FIFO at each path that it opens."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from fencekernel.system import files
from support.cli import SAMPLES

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root has rights that a link could borrow")
USER = 54321
SECRET = "name: roots-secret\n"
MANIFEST, LOG, SESSION = (
    SAMPLES / "manifest.yaml",
    SAMPLES / "theft/audit.log.gz",
    SAMPLES / "theft/claude.jsonl",
)


@pytest.fixture
def folder():
    """A folder that a user can reach, with a file and a folder that are root's alone."""
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        top.chmod(0o755)
        (top / "roots").mkdir(0o700)
        (top / "roots/file").write_text(SECRET)
        (top / "users").mkdir()
        os.chown(top / "users", USER, USER)
        yield top
        assert [(path.name, path.read_text()) for path in (top / "roots").iterdir()] == [("file", SECRET)]


def plant(path, target=None):
    os.mkfifo(path) if target is None else path.symlink_to(target)
    os.chown(path, USER, USER, follow_symlinks=False)
    return path


def run(*argv):
    argv = [sys.executable, "-m", "fencekernel", *map(str, argv)]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=100, stdin=subprocess.DEVNULL)
    assert "Traceback" not in done.stderr and "roots-secret" not in done.stdout + done.stderr
    return done


RUN = ["run", MANIFEST, "--user", "nobody"]
FILES = {
    "manifest": ["check", "{}"],
    "audit log": ["events", "{}"],
    "session": ["correlate", "{}", LOG],
    "suppressions": ["correlate", SESSION, LOG, "--suppress", "{}"],
    "profile": ["compile-apparmor", MANIFEST, "--binary", sys.executable, "-o", "{}"],
    "env file": [*RUN, "--env-file", "{}", "--", "true"],
    "report": [*RUN, "--report", "{}", "--", "true"],
    "run's key": [*RUN, "--record", "{}.kept", "--key", "{}", "--", "true"],
    "learnt manifest": ["learn", "--from", SAMPLES / "recorded/harmless", "-o", "{}"],
    "baseline": ["detonate", SAMPLES / "skills/word-count", "--baseline", "{}"],
    "signing key": ["evidence", "sign", SAMPLES / "recorded/harmless", "--key", "{}"],
    "new key": ["evidence", "keygen", "{}"],
    "journal": [
        "evidence",
        "verify",
        SAMPLES / "recorded/harmless",
        "--key",
        SAMPLES / "recorded.pub",
        "--journal",
        "{}",
    ],
    "tail's output": ["tail", "-", "--ocsf-file", "{}"],
}
FOLDERS = {
    "run's recording": [*RUN, "--record", "{}", "--", "true"],
    "tail's recording": ["tail", "-", "--record", "{}"],
    "below a link": [*RUN, "--record", "{}/more", "--", "true"],
}


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["link", "FIFO"])
@pytest.mark.parametrize("name", [*FILES, *FOLDERS])
def test_a_planted_path_is_refused_by_name(folder, name, kind):
    target = folder / ("roots/file" if name in FILES else "roots")
    path = plant(folder / "users/planted", target if kind == "link" else None)
    done = run(*(str(word).replace("{}", str(path)) for word in (FILES | FOLDERS)[name]))
    assert done.returncode in (1, 2, 125) and str(path) in done.stdout + done.stderr


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["link", "FIFO"])
@pytest.mark.parametrize("name", ["0001.sig", "0001.open", "0002.jsonl"])
def test_signing_uses_nothing_planted_in_a_recording(folder, name, kind):
    kept = folder / "users/kept"
    shutil.copytree(next((SAMPLES / "recorded/harmless").glob("**/0001.jsonl")).parent, kept)
    (kept / name).unlink(missing_ok=True)
    plant(kept / name, folder / "roots/file" if kind == "link" else None)
    assert run("evidence", "keygen", folder / "key").returncode == 0
    done = run("evidence", "sign", kept, "--key", folder / "key")
    assert (done.returncode == 0) == (name != "0002.jsonl"), done.stderr


def test_a_users_link_leads_to_that_users_own_file(folder):
    own = folder / "users/own"
    own.write_text("mine")
    os.chown(own, USER, USER)
    link = plant(folder / "users/link", "own")
    assert files.read_limited(str(link)) == b"mine"
    files.edit_file(str(link), "changed")
    assert (link.is_symlink(), own.read_text(), own.stat().st_uid) == (True, "changed", USER)


def test_roots_own_link_and_device_are_used(folder):
    (folder / "link").symlink_to("roots/../roots/file")
    assert files.read_limited(str(folder / "link")) == SECRET.encode()
    assert files.read_limited(os.devnull) == b""


@pytest.mark.parametrize(
    "write",
    [
        lambda path: files.edit_file(f"{path}/file", "new"),
        lambda path: files.replace_file(f"{path}/file", "new"),
        lambda path: files.create_file(f"{path}/new", b""),
        lambda path: files.make_folder(f"{path}/a/b"),
        lambda path: files.remove_file(f"{path}/file"),
        lambda path: files.open_stored(f"{path}/new", os.O_WRONLY | os.O_CREAT),
    ],
)
def test_nothing_is_written_through_a_users_link(folder, write):
    with pytest.raises(files.PlantedFileError, match=f"uid {USER}"):
        write(plant(folder / "users/link", folder / "roots"))
    assert os.geteuid() == 0


def test_a_second_users_link_is_not_followed_with_the_firsts_rights(folder):
    plant(folder / "users/second", "own")
    os.chown(folder / "users/second", USER + 1, USER + 1, follow_symlinks=False)
    with pytest.raises(files.PlantedFileError, match="two users"):
        files.edit_file(str(plant(folder / "users/first", "second")), "new")
    assert not (folder / "users/own").exists()


def test_roots_own_fifo_is_read_though_its_writer_came_first(folder):
    os.mkfifo(folder / "fifo")
    with subprocess.Popen(
        ["sh", "-c", "echo; echo name: piped > fifo"], cwd=folder, stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        assert run("check", folder / "fifo").returncode == 0
