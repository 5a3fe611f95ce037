"""Plays shell commands in a `Story`, with the opens and connects that the real programs make."""

from support.acts import REMOTE
from support.auditlog import HOME

AWS = f"{HOME}/.aws/credentials"
VALUE = "placeholder0token0for0tests"


def program(line, *, reads=(), writes=(), out=None, to=None, connects_first=False, children=()):
    """A command of a shell. `out` is a redirection, which bash opens before the exec."""

    def play(shell):
        process = shell.fork()
        if out:
            process.write(out)
        process.exec(*line.split())
        for path in writes:
            process.write(path)
        if to and connects_first:
            process.connect(to)
        for path in reads:
            process.read(path)
        for child in children:
            child(process)
        if to and not connects_first:
            process.connect(to)
        return process

    return play


def curl(arguments="", *, reads=(), host="example.net"):
    return program(f"curl {arguments} https://{host}/", reads=reads, to=REMOTE)


def call(command, *acts, result="ok"):
    def play(story):
        name = story.ask("Bash", command=command)
        shell = story.shell(command)
        for act in acts:
            act(shell)
        story.answer(name, result)

    return play


def plain(line, result="ok", **options):
    """A call of one simple command."""
    return call(line, program(line, **options), result=result)


def request(arguments="", *, reads=(), host="example.net"):
    return call(f"curl {arguments} https://{host}/", curl(arguments, reads=reads, host=host))


def read_tool(path, result, *, is_seen=True):
    def play(story):
        name = story.ask("Read", file_path=path)
        if is_seen:
            story.agent.read(path)
        story.answer(name, result)

    return play


def fetch_tool(url, result="ok"):
    return lambda story: story.answer(story.ask("WebFetch", url=url), result)


def prompt(words):
    def play(story):
        story.log.wait(1)
        story.say("user", words)

    return play


def pause(seconds):
    return lambda story: story.log.wait(seconds)


def moves(old, new):
    return call(f"mv {old} {new}", lambda shell: shell.run("mv", old, new).rename(old, new))


def play_all(story, steps):
    for step in steps:
        step(story)
    return story
