import pytest
import yaml

from fencekernel import compile_manifest


class Project:
    """A workspace and a home in a temporary folder."""

    def __init__(self, root):
        self.root, self.work, self.home = root, root / "work", root / "home"
        self.work.mkdir()
        self.home.mkdir()

    def write(self, files):
        for name, content in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(content if isinstance(content, str) else yaml.safe_dump(content))

    def compile(self, *runtimes, trust=False, extends=(), **capabilities):
        manifest = {
            "name": "t",
            "extends": list(extends),
            "runtimes": list(runtimes),
            "capabilities": capabilities,
        }
        self.write({self.work / "m.yaml": manifest})
        return compile_manifest(self.work / "m.yaml", workspace=self.work, home=self.home, trust=trust)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
