"""Which changes to a repository's settings the supervisor stores."""

import pytest

from fencekernel.sandbox.supervisor.git_config import SettingsCheck, UnsafeSettingsError, parse_settings

OLD = '[core]\n\tpager = less\n\thooksPath = .husky\n[remote "origin"]\n\turl = /srv/work/old\n'


def checked(new, *, is_submodule=False, writable="/srv/work"):
    check = SettingsCheck(lambda path: path.startswith(writable))
    return dict(parse_settings(check.checked(OLD.encode(), new.encode(), is_submodule=is_submodule)))


@pytest.mark.parametrize(
    "added",
    [
        "[User]\n\tName = Sam\n",
        '[branch "a.b"]\n\tremote = origin\n\tmerge = refs/heads/a\n',
        '[remote "b"]\n\turl = git@example.com:a/b\n\tpushurl = ssh://example.com:2222/b\n',
        '[remote "b"]\n\turl = ../b.git\n\tpushurl = /srv/elsewhere/b\n',
        '[submodule "s"]\n\turl = https://example.com/s\n\tupdate = rebase\n',
    ],
)
def test_a_harmless_setting_is_stored(added):
    assert checked(OLD + added) == dict(parse_settings((OLD + added).encode()))


@pytest.mark.parametrize(
    "new",
    [
        OLD + "[CORE] FsMonitor = x\n",
        OLD + "[user]\n\tname = a\\\n[x]\n[core]sshCommand=x\n",
        OLD + '[includeIf "onbranch:main"]\n\tpath = x\n',
        OLD + '[advice "x"]\n\tx = 1\n',
        OLD + "[core]\n\tworktree = /home\n",
        OLD + "[core]\n\tpager = less\n",
        OLD + "[broken\n",
        OLD.replace("\thooksPath = .husky\n", ""),
        OLD + '[submodule "s"]\n\tupdate = !x\n',
        OLD + '[branch "a"]\n\tremote = elsewhere\n',
        *(
            f'{OLD}[remote "b"]\n\turl = {url}\n'
            for url in (
                "ext::sh x.git", "helper://x.git", "ssh://-oProxyCommand=x/a", "-x.git", "./plain",
                "/srv/work/b", "/srv/elsewhere/../work/b", "file:///srv/work/b", "file:///srv/%77ork/b",
                "~/b",
            )
        ),
    ],
)  # fmt: skip
def test_what_could_run_a_program_is_refused(new):
    with pytest.raises(UnsafeSettingsError):
        checked(new)


def test_two_settings_that_git_writes_itself_are_made_safe(tmp_path):
    (tmp_path / ".git").mkdir()
    new = f'{OLD}[core]\n\tworktree = ../../../sub\n[remote "b"]\n\turl = {tmp_path}/.\n'
    stored = checked(new, is_submodule=True, writable=str(tmp_path))
    assert ("core.worktree" in stored, stored["remote.b.url"]) == (False, f"{tmp_path}/.git")


def test_a_branch_keeps_no_remote_that_has_gone():
    check, remote = SettingsCheck(lambda _: True), b'[remote "a"]\n\turl = example.com:a\n'
    branch = b'[branch "main"]\n\tremote = a\n'
    assert check.checked(remote + branch, branch, is_submodule=False) == b'[branch "main"]\n'
    with pytest.raises(UnsafeSettingsError):
        check.checked(remote + branch, branch.replace(b" = ", b"="), is_submodule=False)
