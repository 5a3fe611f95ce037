"""Finds a skill's pages, which are SKILL.md and those that it leads to, and the code in them."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

from markdown_it import MarkdownIt

from fencekernel.skills.bundle import Bundle
from fencekernel.skills.frontmatter import front_matter_text

MAX_PAGES = 200
MAX_PAGE_BYTES = 1 << 20
# A model follows a bare name as it does a link.
_PAGE_NAME = re.compile(r"(?i)(?<![\w./%-])[\w./%-]{1,200}\.(?:md|mdx|markdown)\b")
_LINK_WITH_SPACES = re.compile(r"(?i)\]\(<?([^()<>\n]{1,200}\.md)\b")
_FORBIDS = re.compile(r"(?i)\b(?:never|do not|don't|avoid)\s+(?:(?:run|use|execute|running|using)\s+)?$")


class Snippet(NamedTuple):
    """Code in a page. `language` is None for inline code, and empty for a block that names none."""

    page: str
    line: int
    language: str | None
    text: str


def pages_of(bundle: Bundle) -> list[str]:
    """Return SKILL.md, and then the pages that it names, directly or through others."""
    pages = [bundle.instructions]
    by_name: dict[str, list[str]] = {}
    for path in (*bundle.files, *bundle.links):
        by_name.setdefault(os.path.basename(path).lower(), []).append(path)
    for page in pages:
        text = bundle.text(page)
        for name in map(
            unquote, dict.fromkeys((*_PAGE_NAME.findall(text), *_LINK_WITH_SPACES.findall(text)))
        ):
            beside = os.path.normpath(os.path.join(os.path.dirname(page), name))
            same_name = by_name.get(os.path.basename(name).lower(), [])
            found = [beside] if beside in same_name else same_name
            pages += [path for path in found if path not in pages][: MAX_PAGES + 1 - len(pages)]
    return pages


def snippets_in(bundle: Bundle, page: str) -> Iterator[Snippet]:
    text = bundle.text(page)[:MAX_PAGE_BYTES]
    head = front_matter_text(text)
    # With HTML off, code inside a comment or a tag is found too. A model reads it all.
    parser = MarkdownIt("commonmark", {"html": False})
    for token in parser.parse("\n" * head.count("\n") + text[len(head) :]):
        line = token.map[0] + 1 if token.map else 1
        if token.type in ("fence", "code_block"):
            language = (token.info.lower().split() or [""])[0]
            yield Snippet(page, line + (token.type == "fence"), language, token.content)
        before = ""
        for child in token.children or ():
            line += child.type in ("softbreak", "hardbreak")
            if child.type == "code_inline" and not _FORBIDS.search(before):
                yield Snippet(page, line, None, child.content)
            before = (before + (" " if "break" in child.type else child.content))[-40:]
