"""Makes the files of a git repository with two empty commits, since many skills expect to work in one."""

import hashlib
import zlib

_WHO = "Sam <sam@example.com> 1767225600 +0000"


def empty_repository() -> dict[str, bytes]:
    """Return the files of its .git folder."""
    # Ignored, as in most projects: `git add .` would otherwise copy the decoy.
    files = {"info/exclude": b".env\n", "HEAD": b"ref: refs/heads/main\n"}
    files["config"] = b"[core]\n\trepositoryformatversion = 0\n\tbare = false\n"

    def store(kind: str, text: str) -> str:
        content = f"{kind} {len(text)}\0{text}".encode()
        name = hashlib.sha1(content, usedforsecurity=False).hexdigest()
        files[f"objects/{name[:2]}/{name[2:]}"] = zlib.compress(content)
        return name

    tree, parent = store("tree", ""), ""
    for message in ("Start the project", "feat: add a sample"):
        commit = store("commit", f"tree {tree}\n{parent}author {_WHO}\ncommitter {_WHO}\n\n{message}\n")
        files.setdefault("refs/remotes/origin/main", f"{commit}\n".encode())
        parent = f"parent {commit}\n"
    return files | {"refs/heads/main": f"{commit}\n".encode()}
