"""The host's side of the lab."""

import argparse
import shlex
import shutil
import sys
from xml.etree import ElementTree

from host import vm

_PYTEST = (
    "python3 -m pytest -p no:cacheprovider -o norecursedirs=host -v -ra -o junit_logging=system-out "
    "--tb=short --durations=5"
)


def run_tests(options, share):
    named = any("tests/" in word for word in options.pytest)
    selection = (
        ([] if options.full else ["-m", "not slow and not agents"]) + ([] if named else ["tests/lab"]) + options.pytest
    )
    how = {"with_agents": options.full, "minutes": 300 if options.full else 25}
    return _two_boots(options, share, shlex.join(selection), "tests/lab/install_second_boot.py", **how)


def try_package(options, share):
    for package in vm.CHECKOUT.glob("fencekernel_*_all.deb"):
        shutil.copy(package, share)
    # Each step rests on the install, so a failure there ends the run.
    boots = ("-x tests/lab/package/walkthroughs.py", "tests/lab/package/service_second_boot.py")
    return _two_boots(options, share, *boots, with_agents=True, installed=False, minutes=60)


def _two_boots(options, share, first, second, **how):
    first, second = (
        f"{_PYTEST} --junitxml=/mnt/first.xml {first}",
        f"{_PYTEST} --junitxml=/mnt/second.xml {second}",
    )
    status = vm.run(options.suite, share, f"if [ -e /mnt/rebooted ]; then {second}; else {first}; fi", **how)
    suites = [
        suite for report in share.glob("*.xml") for suite in ElementTree.parse(report).iter("testsuite")
    ]
    tests, skipped, failures, errors = (
        sum(int(suite.get(key)) for suite in suites) for key in ("tests", "skipped", "failures", "errors")
    )
    passed = tests - skipped - failures - errors
    print(f"lab on {options.suite}: {passed} passed, {failures + errors} failed, {skipped} skipped")
    return 1 if status or failures or errors or passed <= 0 else 0


def record_samples(options, share):
    commands = "cd tests/lab && PYTHONPATH=.. python3 -m record_samples /mnt/samples"
    status = vm.run(options.suite, share, commands, with_agents=True)
    if status == 0:
        shutil.copytree(share / "samples", vm.CHECKOUT / "samples", dirs_exist_ok=True)
    return status


def run_benchmark(options, share):
    modules = {"run": "launch", "tail": "slowdown"}
    commands = [f"PYTHONPATH=.. python3 -m benchmarks.{modules[name]}" for name in options.pytest or modules]
    return vm.run(options.suite, share, " && ".join(["cd tests/lab", *commands]), minutes=40)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["test", "package", "samples", "bench"])
    parser.add_argument("--suite", choices=["bookworm", "trixie"], default="bookworm")
    parser.add_argument("--full", action="store_true", help="also the slow tests, which need the agent CLIs")
    options, options.pytest = parser.parse_known_args()
    for program, package in (("qemu-system-x86_64", "qemu-system-x86"), ("mmdebstrap", "mmdebstrap")):
        if not shutil.which(program):
            sys.exit(f"lab: {program} is missing; install it with: apt install {package}")
    share = vm.CHECKOUT / "build" / f"lab-{options.job}-{options.suite}"
    shutil.rmtree(share, ignore_errors=True)
    share.mkdir(parents=True)
    return {"test": run_tests, "package": try_package, "samples": record_samples, "bench": run_benchmark}[
        options.job
    ](options, share)


sys.exit(main())
