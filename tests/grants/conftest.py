from types import SimpleNamespace

import pytest

from fencekernel.policy import storage
from fencekernel.policy.manifest import read_manifest
from fencekernel.policy.options import ResolveOptions
from fencekernel.policy.resolve import resolve
from fencekernel.sandbox import grant_book, registry
from fencekernel.sandbox.grant_book import GrantBook, new_grant
from fencekernel.telemetry.audit import notices

MANIFEST = """\
name: widget
runtimes: [shell, coreutils]
capabilities:
  filesystem: {write: ["./**"], deny: [~/diary/**]}
  network: {enabled: true, domains: [example.com]}
"""


class Book(GrantBook):
    """The real store and the real resolution, with a list in place of the kernel."""

    def __init__(self, path, options):
        self.manifest, self.options, self.loaded = read_manifest(str(path)), options, []
        base = resolve(self.manifest, options)
        super().__init__(registry.ProfileState("widget"), base, base)

    def _resolve(self, grants, new):
        return resolve(
            self.manifest,
            self.options._replace(grants=tuple(grants), written_before=tuple(self.state.written)),
        )

    def _load(self, policy):
        self.loaded.append(policy)

    def allow(self, action, target, ttl=60, **more):
        self.give(grant := new_grant(action, str(target), "", "sam", ttl)._replace(**more))
        return grant.id


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A home, a workspace and an installed profile. The store and the audit log are temporary."""
    for name in (
        "home/.ssh/id_rsa",
        "home/.ssh/config",
        "home/notes/a",
        "home/diary/a",
        "work/manifest.yaml",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(MANIFEST)
    for name in ("RUNS", "INSTALLED", "POLICIES", "IN_FORCE"):
        monkeypatch.setattr(registry, name, tmp_path / "run" / name)
    monkeypatch.setattr(storage, "IN_FORCE_FOLDER", str(registry.IN_FORCE))
    monkeypatch.setattr(storage, "INSTALLED_FOLDER", str(tmp_path))
    logged, home, work = [], tmp_path / "home", tmp_path / "work"
    monkeypatch.setattr(
        grant_book,
        "log_notice",
        lambda notice: logged.append(notices.decode(b"uid=0 msg='%s'" % notices.encode(notice))),
    )
    book = Book(work / "manifest.yaml", ResolveOptions(str(work), str(home)))
    (tmp_path / "widget.policy").write_text(storage.render_policy(book.base))
    return SimpleNamespace(
        root=tmp_path, home=home, work=work, manifest=work / "manifest.yaml", book=book, logged=logged
    )
