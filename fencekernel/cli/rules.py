"""`fencekernel rules`: lists and validates detection rules."""

import click

from fencekernel.cli.options import format_option
from fencekernel.cli.output import exit_with, fail, print_json, warn
from fencekernel.detect import coded_rules
from fencekernel.detect.config import read_detection_config
from fencekernel.detect.sigma.load import load_rules
from fencekernel.text.display import plural, printable


@click.group()
def rules() -> None:
    """Show and validate detection rules.

    \b
    Example:
      fencekernel rules list
    """


@rules.command("list")
@click.argument("folders", metavar="[DIR]...", nargs=-1)
@click.option("--rules", "more", metavar="DIR", multiple=True, help="The same as DIR.")
@format_option()
def list_rules(folders: tuple[str, ...], more: tuple[str, ...], form: str) -> None:
    """List the built-in rules, and those in DIR.

    \b
    Example:
      fencekernel rules list --format json
    """
    loaded = read_detection_config(folders + more, (), warn).rules
    listed = [rule for rule in (*loaded.rules, *coded_rules.ALL) if rule.alerts]
    for skipped in loaded.unsupported:
        warn(f"{skipped.source}:{skipped.line}: {skipped.message}")
    if form == "json":
        keys = ("name", "id", "title", "description", "level", "author", "tags", "factors", "source", "line")
        objects = [{key: getattr(rule, key) for key in keys} for rule in listed]
        unsupported = [rule._asdict() for rule in loaded.unsupported]
        print_json({"schema": 1, "rules": objects, "unsupported": unsupported})
        return
    width = min(max(len(rule.name) for rule in listed), 36)
    for rule in listed:
        tags = ", ".join(tag for tag in rule.tags if tag.startswith(("owasp.", "attack.t")))
        print(printable(f"{rule.name:{width}}  {rule.level:8}  {rule.title}{f'  [{tags}]' if tags else ''}"))


@rules.command("check")
@click.argument("folders", metavar="[DIR]...", nargs=-1)
@click.option("--rules", "more", metavar="DIR", multiple=True, help="The same as DIR.")
def check_rules(folders: tuple[str, ...], more: tuple[str, ...]) -> None:
    """Validate rules. Exit 1 if one cannot be evaluated or has an impossible value; 2 for a bad file.

    \b
    Example:
      fencekernel rules check samples/rules
    """
    loaded = load_rules(folders + more)
    for error in loaded.errors:
        fail(error)
    for skipped in loaded.unsupported:
        print(printable(f"{skipped.source}:{skipped.line}: {skipped.message}"))
    for mistake in loaded.mistakes:
        print(printable(mistake))
    usable, unreadable = plural(len(loaded.rules), "rule"), plural(len(loaded.errors), "file")
    print(f"{usable} usable, {len(loaded.unsupported)} not supported, {unreadable} unreadable")
    built_in = sum(rule.is_built_in for rule in loaded.rules)
    print(f"{built_in} of the usable rules are built in, and {len(loaded.rules) - built_in} yours")
    exit_with(2 if loaded.errors else bool(loaded.unsupported or loaded.mistakes))
