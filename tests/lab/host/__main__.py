"""Reads the lab's command line, and starts the job that it names."""

import argparse
import os
import shutil
import signal
import sys

from host import image, packages, parts, runner, vm
from host.checkout import CHECKOUT, LabError

SUITES = ("bookworm", "trixie", image.BACKPORTS)
BENCHMARKS = {"run": "launch", "start": "start_cost", "tail": "slowdown"}


def _new_share(options):
    share = CHECKOUT / "build" / f"lab-{options.job}-{options.suite}"
    runner.empty_folder(share)
    vm.copy_checkout(share)
    return share


def run_tests(options):
    selection = [] if options.full else ["-m", "not slow and not agents"]
    if not any("tests/" in word for word in options.rest):
        selection.append("tests/lab")
    job = runner.pytest_job(selection + options.rest, ["tests/lab/install_second_boot.py"])
    share = _new_share(options)
    disks = {"with_agents": options.full, "with_toolchains": options.toolchains}
    status = vm.run(options.suite, share, job, **disks, minutes=300 if options.full else 30)
    passed, detail = runner.judge(share, status)
    print(f"lab on {options.suite}: {detail}")
    return 0 if passed else 1


def run_parts(options):
    if options.jobs < 1:
        raise LabError("--jobs must be 1 or more")
    if options.jobs > 1:
        os.environ.setdefault("FENCEKERNEL_LAB_CPUS", "1")
    suites = [options.suite] if options.suite else SUITES
    return runner.run_parts(parts.select(options.names), suites, jobs=options.jobs, rerun=options.rerun)


def list_parts(_options):
    print(f"{'part':22} {'minutes':>7}  what it tests")
    for part in parts.PARTS:
        print(f"{part.name:22} {part.minutes:7}  {part.summary}")
    print(f"{'all, on one suite':22} {sum(part.minutes for part in parts.PARTS):7}")
    return 0


def record_samples(options):
    share = _new_share(options)
    commands = "cd tests/lab && PYTHONPATH=.. python3 -m record_samples /mnt/samples"
    status = vm.run(options.suite, share, commands, with_agents=True)
    if status == 0:
        shutil.copytree(share / "samples", CHECKOUT / "samples", dirs_exist_ok=True)
    return status


def run_benchmark(options):
    statuses = []
    for name in options.rest or BENCHMARKS:
        share, counted = _new_share(options), name != "run"
        if counted:
            packages.copy_package("checkout", share)
        command = f"PYTHONPATH=.:tests:tests/lab python3 -P -m benchmarks.{BENCHMARKS[name]}"
        statuses.append(
            vm.run(options.suite, share, command, installed=not counted, counted=counted, minutes=40)
        )
    return max(statuses)


def _parse_arguments():
    parser = argparse.ArgumentParser(prog="lab", description="Run tests and benchmarks in a QEMU guest.")
    jobs = parser.add_subparsers(dest="job", required=True)

    def add_job(name, function, summary, suite=SUITES[0]):
        job = jobs.add_parser(name, help=summary, allow_abbrev=False)
        job.add_argument("--suite", choices=SUITES, default=suite)
        job.set_defaults(function=function)
        return job

    test = add_job("test", run_tests, "run the quick tests; other arguments go to pytest")
    test.add_argument("--full", action="store_true", help="also the tests marked slow or agents")
    test.add_argument("--toolchains", action="store_true", help="boot the system that has the compilers")
    full = add_job("full", run_parts, "run parts of the full lab, by default on every suite", suite=None)
    full.add_argument("names", nargs="*", metavar="PART", help="by default, every part")
    full.add_argument("--jobs", type=int, default=1, help="how many guests run at once")
    full.add_argument("--rerun", action="store_true", help="also run what has passed at this commit")
    jobs.add_parser("parts", help="list the parts").set_defaults(function=list_parts)
    add_job("samples", record_samples, "record samples/")
    add_job("bench", run_benchmark, f"run the benchmarks, or one of: {', '.join(BENCHMARKS)}")
    options, options.rest = parser.parse_known_args()
    # A part that ran only some of its tests must not be recorded as passed.
    if options.rest and options.job not in ("test", "bench"):
        parser.error(f"unrecognized arguments: {' '.join(options.rest)}")
    return options


def main():
    options = _parse_arguments()
    for program, package in (("qemu-system-x86_64", "qemu-system-x86"), ("mmdebstrap", "mmdebstrap")):
        if options.job != "parts" and not shutil.which(program):
            return f"lab: {program} is missing; install it with: apt install {package}"
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return options.function(options)
    except LabError as error:
        return f"lab: {error}"
    except KeyboardInterrupt:
        print("lab: interrupted", file=sys.stderr)
        return 130


sys.exit(main())
