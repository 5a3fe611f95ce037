"""Other people's test suites give the same results under the manifest that `init` writes as unconfined."""

import re

import pytest

from guest import developer, machine, running
from guest.developer import THIRD_PARTY
from guest.machine import HOME

pytestmark = pytest.mark.slow
_PYTEST = "PYTHONPATH=src python3 -m pytest -q -rA -W default | grep -E '^(PASSED|FAILED|ERROR|SKIPPED) '"
_TAPE = f"export NODE_PATH={THIRD_PARTY}/node/node_modules; $NODE_PATH/.bin/tape"
_UNPACK = "tar --strip-components=1 -xf"
# How each is unpacked, how it is tested, and how many of the lines that it prints must show a pass.
PROJECTS = {
    "click": (f"{_UNPACK} {THIRD_PARTY}/python/click-*", _PYTEST, 500),
    "markupsafe": (
        f"{_UNPACK} {THIRD_PARTY}/python/[Mm]arkup*",
        f"python3 setup.py -q build_ext -i >&2; {_PYTEST}",
        50,
    ),
    "minimist": (f"cp -r {THIRD_PARTY}/node/node_modules/minimist/. .", f"{_TAPE} 'test/*.js'", 100),
    "resolve": (
        f"cp -r {THIRD_PARTY}/node/node_modules/resolve/. .",
        # Its other files need fixtures that npm does not publish, or more development dependencies.
        f"{_TAPE} test/{{core,dotdot,f*,m*,node-modules-paths,nonstring,precedence,shadowed_core}}.js",
        100,
    ),
    "zlib": (f"cp -r {THIRD_PARTY}/c/zlib/. .", "CFLAGS=-O0 ./configure --static >&2; make teststatic", 1),
    "itoa": (
        "cp -rL /usr/share/cargo/registry/itoa-1*/. .; "
        "sed -i '/^.dependencies.no-panic/,/^$/d' Cargo.toml; rm -f Cargo.lock",
        "cargo test --offline --test test -- --test-threads 1",
        5,
    ),
}
_RESULT = re.compile(r"(?m)^(?:PASSED|FAILED|ERROR|SKIPPED|ok|not ok|test \w+ \.\.\.) .*|\*\*\* zlib.*")


@pytest.mark.parametrize("name", PROJECTS)
def test_a_suite_gives_the_same_results(name):
    unpack, test, least = PROJECTS[name]
    manifest, folder = developer.manifest(), HOME / "code" / name
    fresh = f"rm -rf {folder}; mkdir {folder}; cd {folder}; {unpack}"
    developer.as_user(fresh)
    free = _RESULT.findall(machine.run(["bash", "-c", f"exec 2>/dev/null; {test}"], folder).output)
    developer.as_user(fresh)
    done = running.run(manifest, ["bash", "-c", test], folder, "--trust", env=developer.VARIABLES)
    passed = [line for line in free if re.match(r"PASSED|ok|test .* ok$|.* OK ", line)]
    print(f"{name}: {len(passed)} of {len(free)} pass unconfined")
    assert len(passed) >= least
    assert _RESULT.findall(done.output) == free
    assert (developer.denials_that_matter(done.report), developer.serious_findings(done.report)) == ([], [])
