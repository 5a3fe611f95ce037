"""Gives the lab's tests their shared fixtures, and selects the tests of one part."""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parent))

from guest import machine
from guest.model import ScriptedModel
from host import parts


def pytest_addoption(parser):
    parser.addoption("--part", help="run only the tests of this part; see host/parts.py")


# First, so that it also sees the tests that -m and -k leave out.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    test_ids = {item: item.nodeid.removeprefix("tests/lab/") for item in items}
    problems = [
        parts.membership_problem(test_id, needs_agents=bool(item.get_closest_marker("agents")))
        for item, test_id in test_ids.items()
    ]
    if any(problems):
        raise pytest.UsageError(*filter(None, problems))
    if name := config.getoption("--part"):
        (part,) = parts.select([name])
        config.hook.pytest_deselected(items=[item for item in items if not part.has(test_ids[item])])
        items[:] = [item for item in items if part.has(test_ids[item])]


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
