"""Runs pytest in a guest, and runs the parts of the full lab, each in a guest and a folder of its own."""

import shlex
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

from host import image, packages, results, vm
from host.checkout import OUTPUT, LabError, current_revision, locked
from host.parts import MAX_MINUTES

_PYTEST = (
    "python3 -m pytest -p no:cacheprovider -o norecursedirs=host -v -ra -o junit_logging=system-out "
    "--tb=short --durations=5"
)
# A part that is merely long should finish and be reported as long. Only a guest that hangs is stopped.
_TIMEOUT_MINUTES = 2 * MAX_MINUTES


def empty_folder(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def pytest_job(first_boot, second_boot):
    """Return the guest's commands, given pytest's arguments before and after a reboot."""
    first = f"{_PYTEST} --junitxml=/mnt/first.xml {shlex.join(first_boot)}"
    second = f"{_PYTEST} --junitxml=/mnt/second.xml {shlex.join(second_boot)}" if second_boot else "false"
    return f"if [ -e /mnt/rebooted ]; then {second}; else {first}; fi"


def judge(share, status, *, boots=1):
    """Return whether the job passed, and the counts of its tests. Each of the boots must pass a test."""
    passes, failed, skipped = [], 0, 0
    for report in share.glob("*.xml"):
        outcomes = [{child.tag for child in case} for case in ElementTree.parse(report).iter("testcase")]
        failed += sum(bool(tags & {"failure", "error"}) for tags in outcomes)
        skipped += sum("skipped" in tags for tags in outcomes)
        passes.append(sum(not tags & {"failure", "error", "skipped"} for tags in outcomes))
    detail = f"{sum(passes)} passed, {failed} failed, {skipped} skipped"
    if failed:
        return False, detail
    if status:
        return False, f"{detail}; pytest exited with {status}"
    if len(passes) < boots or not all(passes):
        return False, f"{detail}; a boot ran no test"
    return True, detail


def _fill_share(part, share):
    empty_folder(share)
    for source in part.packages:
        packages.copy_package(source, share)
    vm.copy_checkout(share)


def _test_in_guest(part, suite, share, *, echo):
    first_boot = [f"--part={part.name}", *(f"tests/lab/{name}" for name in part.first_boot_files)]
    second_boot = [f"--part={part.name}", f"tests/lab/{part.second_boot}"] if part.second_boot else []
    status = vm.run(
        suite,
        share,
        pytest_job(first_boot, second_boot),
        with_agents=part.agents,
        with_toolchains=part.toolchains,
        installed=not part.packages,
        minutes=_TIMEOUT_MINUTES,
        echo=echo,
    )
    return judge(share, status, boots=2 if part.second_boot else 1)


def run_part(part, suite, *, rerun=False, echo=True, output=OUTPUT):
    """Return the part's result, which is an earlier one if the part can be skipped."""
    label, share = f"lab: {part.name} on {suite}", output / suite / part.name
    with locked(share.with_suffix(".lock"), waiting=f"{label}: waiting for another run of it"):
        revision = current_revision()
        if not rerun and (earlier := results.earlier_pass(results.read(output), part.name, suite, revision)):
            print(f"{label}: skipped, since it has passed at this commit", flush=True)
            return earlier
        print(f"{label}: starting; its output is in {share}/output.log", flush=True)
        dirty, began = revision.dirty, None
        try:
            _fill_share(part, share)
            # The guest has its copy now, so only a change made up to here can reach it.
            dirty = dirty or current_revision() != revision
            vm.build_images(suite, with_agents=part.agents, with_toolchains=part.toolchains)
            began = time.monotonic()
            passed, detail = _test_in_guest(part, suite, share, echo=echo)
        except (LabError, OSError, subprocess.CalledProcessError, ElementTree.ParseError) as error:
            passed, detail = False, str(error)
        if vm.stopping.is_set():
            raise KeyboardInterrupt
        seconds = round(time.monotonic() - began, 1) if began else 0
        result = results.Result(part.name, suite, revision.commit, dirty, passed, seconds, detail)
        results.record(output, result)
        print(f"{label}: {'passed' if passed else 'FAILED'} ({detail})", flush=True)
        return result


def _plan(parts, suites):
    """Return the pairs of part and suite to run, and say which cannot run."""
    pairs = []
    for suite in suites:
        for part in parts:
            if suite in part.not_on:
                print(f"lab: {part.name} on {suite}: left out, since its tests cannot run there", flush=True)
            elif part.on_backports or len(suites) == 1 or suite != image.BACKPORTS:
                pairs.append((part, suite))
    if not pairs:
        raise LabError("no part is left to run; choose another SUITE")
    return pairs


def run_parts(parts, suites, *, jobs=1, rerun=False, output=OUTPUT):
    """Run every part on every suite, going on after a failure. Print a summary, and return an exit status."""
    with ThreadPoolExecutor(jobs) as pool:
        runs = [
            pool.submit(run_part, part, suite, rerun=rerun, echo=jobs == 1, output=output)
            for part, suite in _plan(parts, suites)
        ]
        try:
            for run in runs:
                run.result()
        except BaseException:
            vm.stopping.set()
            pool.shutdown(cancel_futures=True)
            raise
        finally:
            finished = [run.result() for run in runs if not run.cancelled() and not run.exception()]
            print(f"\n{results.table(finished)}", end="", flush=True)
    return 0 if all(result.passed for result in finished) else 1
