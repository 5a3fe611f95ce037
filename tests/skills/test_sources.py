"""Tests that a skill is the same from each kind of source. The servers are local ones."""

import io
import json
import shutil
import stat
import subprocess
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fencekernel.skills import archives
from support import cli
from support.skills import skill


def inspected(target):
    result = cli.run("inspect", target, "--format", "json")
    assert result.status == 0, result
    (found,) = result.json["skills"]
    return found


def refusal(target):
    result = cli.run("inspect", target)
    assert result.status == 2 and "Traceback" not in result.err
    return result.err


@pytest.fixture
def root(tmp_path):
    return skill(tmp_path / "source", files={"scripts/run.py": "print(1)\n"})


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Serve the folder `site`, and return its URL."""
    (tmp_path / "site").mkdir()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(("form", "name"), [("zip", "a.zip"), ("zip", "a.skill"), ("gztar", "a.tgz")])
def test_an_archive_has_its_folders_digest(form, name, root, tmp_path):
    shutil.move(shutil.make_archive(tmp_path / "made", form, root.parent), tmp_path / name)
    assert inspected(tmp_path / name)["digest"] == inspected(root)["digest"]


def test_a_page_stands_for_its_folder_and_any_change_shows_in_the_digest(root):
    before = inspected(root)["digest"]
    assert inspected(root / "SKILL.md")["digest"] == before
    (root / "scripts/run.py").write_text("print(2)\n")
    assert inspected(root)["digest"] != before


@pytest.mark.parametrize("names", [["../out"], ["/out"], ["link", "link/out"], ["a/b", "a//b"]], ids=str)
def test_an_archive_writes_nothing_outside(names, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in names:
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFLNK if name == "link" else stat.S_IFREG) << 16
            archive.writestr(entry, str(tmp_path))
    assert "a.zip" in refusal(tmp_path / "a.zip")
    assert not (tmp_path / "out").exists()


def test_an_archive_past_the_limit_is_refused(root, tmp_path, monkeypatch):
    archive = shutil.make_archive(tmp_path / "a", "zip", root.parent)
    monkeypatch.setattr(archives, "MAX_SOURCE_FILES", 1)
    assert "more than 1 files" in refusal(archive)


def test_what_follows_a_damaged_header_or_precedes_a_zip_is_judged(root, tmp_path):
    def member(name):
        entry, content = tarfile.TarInfo(f"tidy/{name}"), (root / name).read_bytes()
        entry.size = len(content)
        return entry.tobuf() + content.ljust(512, b"\0")

    with open(shutil.make_archive(tmp_path / "other", "zip", skill(tmp_path / "other")), "rb") as other:
        (tmp_path / "a.tar").write_bytes(
            member("SKILL.md") + b"x" * 512 + member("scripts/run.py") + other.read()
        )
    assert inspected(tmp_path / "a.tar")["digest"] == inspected(root)["digest"]


def test_a_link_to_a_skill_counts_on_this_host_but_not_in_an_archive(root, tmp_path):
    (tmp_path / "links").mkdir()
    (tmp_path / "links/tidy").symlink_to(root)
    assert inspected(tmp_path / "links")["name"] == "tidy"
    assert "holds no SKILL.md" in refusal(shutil.make_archive(tmp_path / "a", "tar", tmp_path / "links"))


def test_a_file_that_is_no_archive_is_refused(root):
    assert "is not an archive" in refusal(root / "scripts/run.py")


def test_a_repository_is_fetched_at_its_ref_with_the_users_settings(root, site, tmp_path, monkeypatch):
    def git(*words):
        who = ["-c", "user.name=Sam", "-c", "user.email=sam@example.com"]
        return subprocess.check_output(["git", "-C", root.parent, *who, *words], text=True).strip()

    first = inspected(root)["digest"]
    (root.parent / ".gitattributes").write_text("*.py filter=mine\n")
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "One"], ["tag", "v1"]):
        git(*words)
    (root / "scripts/run.py").write_text("print(2)\n")
    git("commit", "-qam", "Two")
    git("clone", "-q", "--bare", ".", served := tmp_path / "site/sam/skills")
    git("-C", served, "update-server-info")
    settings = f'[url "{site}/"]\ninsteadOf = https://github.com/\n'
    (tmp_path / "settings").write_text(f'{settings}[filter "mine"]\nsmudge = touch {tmp_path}/ran\n')
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "settings"))
    newest = inspected(f"{site}/sam/skills")
    assert (newest["digest"], newest["revision"]) == (inspected(root)["digest"], git("rev-parse", "HEAD"))
    assert inspected("github:sam/skills@v1")["digest"] == inspected(f"file://{served}#v1")["digest"] == first
    assert "git could not fetch it" in refusal("github:sam/skills@v2")
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
def test_an_npm_package_is_fetched_without_running_its_scripts(root, site, tmp_path, monkeypatch):
    scripts = dict.fromkeys(("prepack", "prepare", "postinstall"), f"touch {tmp_path}/ran")
    about = {"name": "tidy", "version": "1.0.0", "scripts": scripts}
    (root / "package.json").write_text(json.dumps(about))
    with tarfile.open(tmp_path / "site/tidy.tgz", "w:gz") as archive:
        archive.add(root, "package")
    versions = {"1.0.0": about | {"dist": {"tarball": f"{site}/tidy.tgz"}}}
    listing = {"name": "tidy", "dist-tags": {"latest": "1.0.0"}, "versions": versions}
    (tmp_path / "site/tidy").write_text(json.dumps(listing))
    for spelling in (str.lower, str.upper):
        monkeypatch.setenv(spelling("npm_config_registry"), site)
        monkeypatch.setenv(spelling("npm_config_cache"), str(tmp_path / "cache"))
    found = inspected("npm:tidy@1.0.0")
    assert (found["digest"], found["revision"]) == (inspected(root)["digest"], "tidy-1.0.0.tgz")
    assert not (tmp_path / "ran").exists()


def test_a_wheel_is_fetched_and_a_source_package_is_not_built(root, site, tmp_path, monkeypatch):
    for name in ("tidy", "built"):
        (tmp_path / "site" / name).mkdir()
    with zipfile.ZipFile(tmp_path / "site/tidy/tidy-1.0-py3-none-any.whl", "w") as wheel:
        for path in ("SKILL.md", "scripts/run.py"):
            wheel.write(root / path, f"tidy/{path}")
        wheel.writestr("tidy-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tidy\nVersion: 1.0\n")
        wheel.writestr("tidy-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    with tarfile.open(tmp_path / "site/built/built-1.0.tar.gz", "w:gz") as archive:
        entry, code = tarfile.TarInfo("built-1.0/setup.py"), f"open('{tmp_path}/ran', 'w')".encode()
        entry.size = len(code)
        archive.addfile(entry, io.BytesIO(code))
    settings = {"INDEX_URL": site, "EXTRA_INDEX_URL": site, "CONFIG_FILE": "/dev/null", "NO_CACHE_DIR": "1"}
    for name, value in settings.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    assert inspected("pypi:tidy==1.0")["digest"] == inspected(root)["digest"]
    assert "only wheels are fetched" in refusal("pypi:built")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("target", ["npm:../folder", "npm:--help", "pypi:./a", "github:sam/skills@--all"])
def test_a_name_is_never_taken_as_a_path_or_an_option(target):
    assert "github:OWNER/REPO[@REF]" in refusal(target)
