import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))

from guest import machine
from guest.model import ScriptedModel


@pytest.fixture(scope="session", autouse=True)
def _keep_every_record():
    machine.keep_every_record()


@pytest.fixture(scope="session")
def model():
    return ScriptedModel()


@pytest.fixture
def log(request):
    """A place for a test's audit log. It is on the host too, under build/, for a look afterwards."""
    folder = Path("/mnt/logs") / "".join(char if char.isalnum() else "-" for char in request.node.name)[:100]
    folder.mkdir(parents=True, exist_ok=True)
    return folder / "audit.log"
