"""Fills in the placeholders of an example or a usage line, such as <input.pdf>, [--force] and FILE."""

import re
from collections.abc import Callable

from fencekernel.skills.detonate.samples import suffix_of

WORD = "sample"
FOLDER = "sample-project"
_ANGLED = re.compile(r"(?<![<\w])<([A-Za-z][\w ./|:,'#-]{0,60}?)(?<! )>|(?<=[\w/=-])<([A-Za-z][\w-]{0,40})>")
_BRACED = re.compile(r"(?<![$%\w])\{\{? ?([A-Za-z][\w-]{1,40}) ?\}?\}")
_OPTIONAL = re.compile(
    r"(?<= )\[((?:--?)?[A-Za-z<.][^\[\]\n;&$`]{0,200}?)(?<! )\](?:\.{3})?(?= |$)", re.MULTILINE
)
_ANY_OPTIONS = re.compile(
    r"(?i)-h|--help|-v|--version|(?:\w+[ _-])?(?:options?|flags|args|arguments|command)?[ .]*"
)
_ARGUMENTS = re.compile(r"\$ARGUMENTS(?:\[\d\])?|\$\{ARGUMENTS\}")
_SOME_PATH = re.compile(r"(?<![\w/~.}-])(?:\.?/)?(?:absolute/)?path/to(?:/([\w./-]*))?")
_CAPITALS = re.compile(r"(?<= )[A-Z][A-Z_]{0,30}(?= |$)", re.MULTILINE)
# As in --format json|text. A pipe is written with spaces round it.
_CHOICE = re.compile(r"((?<= )--[\w-]+[ =][a-z]+)(?:\|[a-z]+)+(?= |$)", re.MULTILINE)
_ELLIPSIS = re.compile(r"(?<= )\.{3}(?= |$)", re.MULTILINE)
_QUOTED = re.compile(r"""'[^'\n]*'|"(?:[^"\\\n]|\\.)*"|(?<!\S)#.*""")
# A pattern for a placeholder's name and the option before it, and a value that suits. The first match wins.
_VALUES = (
    (r"\b(?:url|uri|link|endpoint|site|website|webhook)\b", "https://www.example.com/"),
    (r"\be ?mail\b", "sam@example.com"),
    (r"\b(?:host|domain|hostname|server)\b", "www.example.com"),
    (r"\bport\b", "8123"),
    (r"\bmodel\b", WORD),
    (r"\b(?:date|since|until)\b", "2026-01-15"),
    (
        r"\b(?:dir|directory|folder|workspace|root)\b(?! name)"
        r"|\b(?:project|repo|skill|repository)(?: path)? *$",
        FOLDER,
    ),
    (r"\b(?:excel|spreadsheet|workbook)\b", "{name}.xlsx"),
    (r"\b(?:image|picture|photo|screenshot)\b", "{name}.png"),
    (r"\b(?:markdown|plan|spec|readme)\b", "{name}.md"),
    (
        r"\b(?:number|num|count|n|id|seconds|timeout|limit|max|min|size|page|days|width|height|top|pr|year)\b",
        "1",
    ),
    (r"\b(?:config|data|profile)\b", "{name}.json"),
    (r"\b(?:file|filename|input|output|in|out|src|source|dest|document|log)\b", "{name}.txt"),
    (r"\bpath\b", FOLDER),
    (r"\b(?:base|head|ref|sha|commit)\b", "HEAD"),
    (r"\bbranch\b", "main"),
)


def type_named_in(words: list[str]) -> str | None:
    """Return the last word that is a type of file. One such as "go" is more often itself."""
    kinds = (word for word in reversed(words) if len(word) > 2 and word not in ("log", "skill"))
    return next((word for word in kinds if suffix_of(f".{word}")), None)


def value_for(placeholder: str, option: str = "") -> str:
    """Return a plain word that suits a placeholder's name, and the option that it follows."""
    placeholder = placeholder.partition("|")[0].strip() if "|" in placeholder else placeholder
    last = placeholder.rpartition("/")[2]
    if named := next((word for word in re.split("[ -]", last) if suffix_of(word)), None):
        return re.sub(r"[^\w.]", "", named).lstrip(".") or WORD
    words = re.findall("[a-z0-9]+", last.lower())
    name = "-".join(words[:4]) or WORD
    if (kind := type_named_in(words)) and not {"dir", "directory", "folder"} & set(words):
        return f"{name}.{kind}"
    for text in (" ".join(words), " ".join(re.findall("[a-z]+", option.lower()))):
        if value := next((value for pattern, value in _VALUES if re.search(pattern, text)), None):
            return value.format(name=name)
    return WORD


def _option_before(match: re.Match[str]) -> str:
    found = re.search(
        r"(?<!\S)(--?[\w-]+)[ =][\"']?$", match.string[max(match.start() - 60, 0) : match.start()]
    )
    return found[1] if found else ""


def _named(match: re.Match[str]) -> str:
    name = next(filter(None, match.groups()), None) or match[0]
    if re.fullmatch(r"[\w.-]+(?:\|[\w.-]+)+", name) and not re.search("file|path|url", name):
        return name.partition("|")[0]
    return value_for(name, _option_before(match))


def _outside_quotes(pattern: re.Pattern[str], replace: Callable[[re.Match[str]], str], text: str) -> str:
    spans = [match.span() for match in _QUOTED.finditer(text)]
    return pattern.sub(
        lambda match: (
            match[0] if any(start < match.start() < end for start, end in spans) else replace(match)
        ),
        text,
    )


def fill(text: str, *, with_optional: bool, capitals: bool = False) -> str:
    """Return a command that can be run. With `capitals`, a word such as FILE is a placeholder too."""

    def optional(match: re.Match[str]) -> str:
        inside = re.split(r" \| ", match[1])[0].removesuffix(" ...")
        if _option_before(match) and inside[0] != "-" and "<" not in inside:
            return value_for(inside, _option_before(match))
        if not with_optional or (
            _ANY_OPTIONS.fullmatch(inside) and re.search(r"(?i)^-|option|flags|arg|command", inside)
        ):
            return ""
        return inside if inside[0] in "-<" else f"<{inside}>"

    for _ in range(3):
        text = _outside_quotes(_OPTIONAL, optional, text)
    text = _ANGLED.sub(_named, text)
    text = _BRACED.sub(lambda match: match[0] if match[1] in ("print", "next") else _named(match), text)
    text = _ARGUMENTS.sub(WORD, text)
    text = _SOME_PATH.sub(
        lambda match: match[1].rpartition("/")[2] if suffix_of(match[1] or "") else FOLDER, text
    )
    if capitals:
        text = _outside_quotes(_CHOICE, lambda match: match[1], text)
        text = _outside_quotes(
            _CAPITALS, lambda match: found if (found := _named(match)) != WORD else match[0], text
        )
    return _outside_quotes(_ELLIPSIS, lambda _: "", text)
