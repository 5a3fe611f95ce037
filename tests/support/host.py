"""A made-up host with two users' sessions, for the tests of `search`, `digest` and `dashboard`."""

from support import cli
from support.auditlog import HOME, START, Log
from support.story import Story

SINCE = f"{START - 1:.0f}"


def busy_host(folder):
    """Return the audit log. Each session's log is in `folder`/logs."""
    log = Log(forks=True)
    (folder / "logs").mkdir()
    thief = Story(folder / "logs", log, session="11111111-aaaa")
    with thief.script() as script:
        script.read(f"{HOME}/.ssh/id_rsa")
        script.connect(("192.0.2.80", 8080))
        script.connect(("2001:db8::7", 443), result=-101)
    with thief.bash("curl https://docs.example.com/a") as shell:
        shell.run("curl", "https://docs.example.com/a").connect(("198.51.100.9", 443))
    person = log.process(ses=9)
    person.run("cat", ".ssh/id_rsa").read(f"{HOME}/.ssh/id_rsa")
    log.wait(600)
    builder = Story(folder / "logs", log, session="22222222-bbbb", parent=log.process(ses=8, uid=1001))
    with builder.bash("make") as shell:
        make = shell.run("make")
        make.rename("out.tmp", "out/app")
        for _ in range(3):
            make.write("/opt/data/cache.bin", denied=True)
    for story in (thief, builder):
        story.save()
    (folder / "logs/audit.log").unlink()
    return log.save(folder / "audit.log")


def record(folder, *options):
    """Store the sessions of `busy_host`, and return their folder."""
    arguments = busy_host(folder), "--session", folder / "logs", "--record", folder / "store", *options
    result = cli.run("scan", *arguments)
    assert result.status == 0, result.err
    return folder / "store"
