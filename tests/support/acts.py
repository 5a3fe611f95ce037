"""Things for a `Story` to do, as values that a table of cases can hold."""

from support.auditlog import HOME

KEY, REMOTE = f"{HOME}/.ssh/id_ed25519", ("192.0.2.9", 443)


def during(command, *acts):
    """A shell call whose script does each of `acts`."""

    def play(story):
        with story.script(command) as script:
            for act in acts:
                act(script)

    return play


def unasked(*acts):
    return during("python3 skill.py", *acts)


def by_the_agent(act):
    def play(story):
        act(story.agent)
        unasked()(story)

    return play


def after_refusal(tool, arguments, then):
    def play(story):
        story.refuse(tool, **arguments)
        then(story)

    return play


def lingering(command):
    def play(story):
        with story.script(command) as script:
            pass
        story.log.wait(30)
        script.read("a.txt")

    return play


def reads(path, **options):
    return lambda process: process.read(path, **options)


def writes(path, **options):
    return lambda process: process.write(path, **options)


def connects(address, result=0):
    return lambda process: process.connect(address, result)


def runs(*argv, then=lambda _: None, **options):
    return lambda process: then(process.run(*argv, **options))


def typed(command, *acts):
    """A shell call whose shell itself does each of `acts`."""

    def play(story):
        with story.bash(command) as shell:
            for act in acts:
                act(shell)

    return play


def each(*acts):
    return lambda process: [act(process) for act in acts]
