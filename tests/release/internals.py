"""The only internal imports of these tests, for what the command line does only as root or under /etc.

Update this file when the internals move. As a script, `internals.py FOLDER ARGUMENT...` is the command line
with its installed profiles and policies in FOLDER.
"""

import json
import sys
from pathlib import Path

from fencekernel.cli import main
from fencekernel.model.codec import report_object
from fencekernel.model.report import Denial, Report, RequestCount
from fencekernel.policy.storage import read_policy, render_policy
from fencekernel.sandbox import install
from fencekernel.skills.detonate import skill_rules
from fencekernel.skills.detonate.capabilities import read_baseline


def installed_paths(name):
    return [str(path(name)) for path in (install.profile_file, install.policy_file, install.rules_file)]


def rewritten_policy(path):
    return json.loads(render_policy(read_policy(str(path))).partition("\n")[2])


def baseline_capabilities(path):
    return sorted(read_baseline(str(path)))


def detonation_rules():
    return {rule.name: rule.level for rule in skill_rules.ALL}


def run_report():
    """Return the JSON of `run --report`, but for its key `run`, with one denial and one request."""
    denial = Denial("read", "/srv/other/a", "not granted", "grant it", "ssh", "cat", "1", False, 2)
    request = RequestCount("example.com", 443, "192.0.2.10:443", "ok", 1010, "curl", "2", 3)
    return report_object(Report(denials=[denial], requests=[request]), masked=True)


if __name__ == "__main__":
    install.PROFILES = install.POLICIES = Path(sys.argv.pop(1))
    main()
