"""Safe file access: planted links and FIFOs gain nothing, and ordinary files work."""

import os
import shutil

import pytest

from fencekernel.model.errors import InputError
from fencekernel.system import files
from support import cli


@pytest.fixture(params=["link", "fifo"])
def planted(request, tmp_path):
    (tmp_path / "victim").write_text("kept")
    path = tmp_path / "planted"
    os.mkfifo(path) if request.param == "fifo" else path.symlink_to("victim")
    yield str(path)
    assert (tmp_path / "victim").read_text() == "kept"


def test_a_planted_file_is_neither_read_nor_written_through(planted):
    assert files.read_head(planted, 10) == b""
    for refuses in (files.open_as_owner, files.read_generated, files.ResultFile):
        with pytest.raises(InputError):
            refuses(planted)
    with pytest.raises(FileExistsError):
        files.create_file(planted, b"new")
    files.replace_file(planted, "new")
    assert files.read_head(planted, 10) == b"new"


def test_an_ordinary_file_is(tmp_path):
    path = str(tmp_path / "file")
    files.create_file(path, files.MARKER.encode())
    assert files.read_generated(path) == files.MARKER
    result = files.ResultFile(path)
    assert files.read_head(path, 6) == b"# Made"
    result.write("new")
    with files.open_as_owner(path) as file:
        assert file.read() == b"new"


def test_a_replacement_that_fails_leaves_nothing_behind(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(IsADirectoryError):
        files.replace_file(tmp_path / "folder", "text")
    assert os.listdir(tmp_path) == ["folder"]


@pytest.mark.parametrize("name", ["0001.signing", "0001.sig"])
def test_signing_a_recording_follows_no_link(tmp_path, name):
    shutil.copytree(cli.SAMPLES / "recorded/theft", tmp_path / "theft")
    (tmp_path / "victim").write_text("kept")
    (tmp_path / "theft" / name).symlink_to(tmp_path / "victim")
    assert cli.run("evidence", "keygen", tmp_path / "key").status == 0
    cli.run("evidence", "sign", tmp_path / "theft", "--key", tmp_path / "key")
    assert (tmp_path / "victim").read_text() == "kept"
