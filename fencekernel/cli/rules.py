"""`fencekernel rules`, and the options that choose rules and suppressions."""

import fnmatch
import json
from collections.abc import Sequence
from datetime import date
from typing import Any

import click

from fencekernel.cli.output import fail, warn
from fencekernel.detect.config import DetectionConfig
from fencekernel.detect.detector import UNTRACED
from fencekernel.detect.sigma.load import Rule, Unsupported, load_rules
from fencekernel.detect.suppress import read_suppressions
from fencekernel.model.gap import Gap
from fencekernel.text.masking import plural, printable


def _not_evaluated(rule: Unsupported) -> str:
    return f"the rule {rule.title!r} is not evaluated: {rule.reason}"


def read_judging(options: dict[str, Any], more: Sequence[Rule] = ()) -> DetectionConfig:
    """`more` are rules of the command's own, which a suppression may name."""
    loaded = load_rules(options["rules"])
    if loaded.errors:
        raise loaded.errors[0]
    suppressions = [each for path in options["suppress"] for each in read_suppressions(path)]
    for each in suppressions:
        if not fnmatch.filter(
            [rule.name for rule in (*loaded.rules, UNTRACED, *more)], each.patterns["rule"]
        ):
            warn(f"{each.source}:{each.line}: no rule has this name; `fencekernel rules list` shows them")
        if each.expires < date.today():
            warn(
                f"{each.source}:{each.line}: this suppression expired on {each.expires}, and no "
                "longer applies"
            )
    gaps = [
        Gap("rule", _not_evaluated(rule), source=rule.source, line=rule.line) for rule in loaded.unsupported
    ]
    return DetectionConfig(loaded, [each for each in suppressions if each.expires >= date.today()], gaps)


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
@click.option("--format", "form", type=click.Choice(["text", "json"]), default="text")
def list_rules(folders: tuple[str, ...], more: tuple[str, ...], form: str) -> None:
    """List the built-in rules, and those in DIR.

    \b
    Example:
      fencekernel rules list --format json
    """
    loaded = read_judging({"rules": folders + more, "suppress": ()}).rules
    listed = [rule for rule in (*loaded.rules, UNTRACED) if rule.alerts]
    for each in loaded.unsupported:
        warn(f"{each.source}:{each.line}: {_not_evaluated(each)}")
    if form == "json":
        keys = ("name", "id", "title", "description", "level", "author", "tags", "factors", "source", "line")
        objects = [{key: getattr(rule, key) for key in keys} for rule in listed]
        print(
            json.dumps(
                {
                    "schema": 1,
                    "rules": objects,
                    "unsupported": [each._asdict() for each in loaded.unsupported],
                },
                indent=2,
            )
        )
        return
    width = min(max(len(rule.name) for rule in listed), 36)
    for rule in listed:
        tags = ", ".join(tag for tag in rule.tags if tag.startswith(("owasp.", "attack.t")))
        print(printable(f"{rule.name:{width}}  {rule.level:8}  {rule.title}{f'  [{tags}]' if tags else ''}"))


@rules.command("check")
@click.argument("folders", metavar="[DIR]...", nargs=-1)
@click.option("--rules", "more", metavar="DIR", multiple=True, help="The same as DIR.")
def check_rules(folders: tuple[str, ...], more: tuple[str, ...]) -> None:
    """Validate rules. Exit 1 if one cannot be evaluated, and 2 if a file cannot be read.

    \b
    Example:
      fencekernel rules check samples/rules
    """
    loaded = load_rules(folders + more)
    for error in loaded.errors:
        fail(error)
    for each in loaded.unsupported:
        print(printable(f"{each.source}:{each.line}: {_not_evaluated(each)}"))
    print(
        f"{plural(len(loaded.rules), 'rule')} usable, {len(loaded.unsupported)} not supported, "
        f"{plural(len(loaded.errors), 'file')} unreadable"
    )
    click.get_current_context().exit(2 if loaded.errors else 1 if loaded.unsupported else 0)
