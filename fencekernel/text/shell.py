"""Splits a shell command into simple commands. It runs nothing, and rejects syntax that it does not know."""

import re
from typing import NamedTuple

MAX_LENGTH = 1 << 20
MAX_DEPTH = 24
# Placeholder for the part of a word whose value is known only at run time.
UNKNOWN = "\0"
_OPERATOR = re.compile(r"\d{0,3}(?:<<<|<<-?|<>|<&|>>|>&|>\||[<>])(?!\()|&>>?|&&|\|\||\|&|;;&?|;&|[|&;()\n]")
_PLAIN = re.compile(r"[^\s|&;()<>\\'\"$`]+")
_QUOTED = re.compile(r'[^"\\$`]+')
_BLANK = re.compile(r"(?:[^\S\n]|\\\n)*(?:#[^\n]*)?")
_VARIABLE = re.compile(r"\$(?:\{(\w+)(?::?[-?][^${}`'\"\\]*)?\}|([A-Za-z_]\w*)|[\d@*#?$!-])")
_DEFAULT = r"\$\{(\w+):?-([^${}`'\"\\]+)\}"
_ESCAPE = r"(?s)\\(?:x([0-9a-fA-F]{1,2})|u([0-9a-fA-F]{1,4})|([0-7]{1,3})|(.))"
_KEYWORDS = ("if", "then", "elif", "else", "while", "until", "do", "{", "!", "fi", "done", "}", "esac")


class UnparsedError(ValueError):
    """A command could not be parsed. The message says why."""


class Word(NamedTuple):
    """One shell word, with its quotes removed."""

    # A variable is left as UNKNOWN, its name, UNKNOWN.
    text: str
    # Whether the shell expands a leading ~, and any * ? [ or {.
    expands_home: bool = False
    is_pattern: bool = False
    # The commands whose output is substituted into it.
    inner: tuple["SimpleCommand", ...] = ()
    # Each ${NAME:-default} in it.
    defaults: tuple[tuple[str, str], ...] = ()


class SimpleCommand(NamedTuple):
    """One program invocation, with its redirections and its place in the script."""

    words: list[Word]
    # Each operator with its target. Only `2>` keeps its descriptor.
    redirects: list[tuple[str, Word]]
    # Here-documents and here-strings.
    inputs: list[Word]
    # The commands before it in its pipeline.
    upstream: tuple["SimpleCommand", ...]
    # How many subshells it is in.
    depth: int
    # The same for all the commands of one subshell.
    scope: object
    # Its words are values, as in a `for` list or a test, and no program runs.
    is_data: bool = False


class _Parser:
    def __init__(self, text: str, depth: int) -> None:
        self.text, self.at, self.depth = text, 0, depth
        self.functions: set[str] = set()
        self._heredocs: list[tuple[Word, bool, bool, list[Word]]] = []

    def _take(self, pattern: re.Pattern[str]) -> str | None:
        if match := pattern.match(self.text, self.at):
            self.at = match.end()
            return match[0]
        return None

    def _until(self, closing: str) -> str:
        end = self.text.find(closing, self.at)
        if end < 0:
            raise UnparsedError(f"a {closing} is missing")
        taken, self.at = self.text[self.at : end], end + len(closing)
        return taken

    def _descend(self) -> None:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise UnparsedError(f"it is nested more than {MAX_DEPTH} deep")

    def commands(self, *, nested: bool = False) -> list[SimpleCommand]:
        """Parse commands up to the end of the text or, with `nested`, up to the closing parenthesis."""
        self._descend()
        found: list[SimpleCommand] = []
        pipeline: list[SimpleCommand] = []
        cases, wants_pattern, scope = 0, False, object()
        while True:
            command = SimpleCommand([], [], [], tuple(pipeline[-16:]), self.depth, scope)
            ending = self._simple_command(command)
            while command.words and command.words[0].text in _KEYWORDS:
                if command.words.pop(0).text == "esac":
                    cases, wants_pattern = cases - 1, False
            first = command.words[0].text if command.words else ""
            if first == "function" and command.words[1:]:
                self.functions.add(command.words[1].text)
                command.words[:3] = []
            if first == "case":
                cases, wants_pattern = cases + 1, True
            command = command._replace(is_data=wants_pattern or first in ("for", "select", "[["))
            pipeline = (
                [*pipeline[-15:], command] if ending in ("|", "|&") or (ending == "\n" and not first) else []
            )
            if ending == "(" and not wants_pattern:
                found += self._parenthesis(command)
                continue
            if command.words or command.redirects:
                found.append(command)
            if ending == ")" and wants_pattern:
                wants_pattern = False
            elif ending in (")", None):
                if nested != (ending == ")"):
                    raise UnparsedError("its brackets do not pair up")
                self.depth -= 1
                return found
            wants_pattern |= cases > 0 and ending in (";;", ";&", ";;&")

    def _parenthesis(self, before: SimpleCommand) -> list[SimpleCommand]:
        last = before.words[-1].text if before.words else ""
        if self.text.startswith("(", self.at) and last in ("", "for"):
            return self._expansions(self._until("))"))
        inside = self.commands(nested=True)
        if last.endswith("="):
            return [item._replace(is_data=True) if item.depth == self.depth + 1 else item for item in inside]
        if last and (inside or len(before.words) > 1):
            raise UnparsedError("it has an unexpected (")
        self.functions.add(last)
        return [command._replace(upstream=before.upstream + command.upstream) for command in inside]

    def _simple_command(self, command: SimpleCommand) -> str | None:
        """Fill in the command, and return the operator after it."""
        in_test = False
        while True:
            self._take(_BLANK)
            if self.at >= len(self.text):
                return None
            operator = self._take(_OPERATOR)
            if operator is None:
                command.words.append(word := self._word())
                is_first = len(command.words) < 8 and all(w.text in _KEYWORDS for w in command.words[:-1])
                in_test = (in_test and word.text != "]]") or (word.text == "[[" and is_first)
            elif in_test:
                continue
            elif "<" in operator or ">" in operator:
                self._redirect(command, operator if operator[:2] == "2>" else operator.lstrip("0123456789"))
            else:
                if operator == "\n":
                    self._read_heredocs()
                return operator

    def _redirect(self, command: SimpleCommand, operator: str) -> None:
        self._take(_BLANK)
        start, target = self.at, self._word()
        if operator == "<<<":
            command.inputs.append(target)
        elif operator.startswith("<<"):
            is_literal = self.text[start : self.at] != target.text
            self._heredocs.append((target, operator == "<<-", is_literal, command.inputs))
        elif not (operator[-1] == "&" and re.fullmatch(r"\d*-?", target.text)):
            command.redirects.append((operator, target))

    def _read_heredocs(self) -> None:
        pending, self._heredocs = self._heredocs, []
        for delimiter, strips_tabs, is_literal, inputs in pending:
            indent = "\t*" if strips_tabs else ""
            closing = re.compile(rf"(?m)^{indent}{re.escape(delimiter.text)}(?:\n|\Z|(?=\)))")
            end = closing.search(self.text, self.at)
            body = self.text[self.at : end.start() if end else None]
            self.at = end.end() if end else len(self.text)
            inputs.append(Word(body, inner=() if is_literal else tuple(self._expansions(body))))

    def _expansions(self, text: str) -> list[SimpleCommand]:
        parser, inner = _Parser(text, self.depth), list[SimpleCommand]()
        parser._descend()
        while parser.at < len(text):
            if not parser._take(_QUOTED):
                parser._escape_or_expansion(inner, quoted=True)
        return inner

    def _word(self) -> Word:
        start, pieces, inner, is_pattern = self.at, [], list[SimpleCommand](), False
        while char := self.text[self.at : self.at + 1]:
            if plain := self._take(_PLAIN):
                pieces.append(plain)
                is_pattern |= any(mark in plain for mark in "*?[{")
            elif char == "'":
                self.at += 1
                pieces.append(self._until("'"))
            elif char == '"':
                self.at += 1
                while not self.text.startswith('"', self.at):
                    if self.at >= len(self.text):
                        raise UnparsedError('a " is missing')
                    pieces.append(self._take(_QUOTED) or self._escape_or_expansion(inner, quoted=True))
                self.at += 1
            elif char in "\\$`" or self.text.startswith(("<(", ">("), self.at):
                pieces.append(self._escape_or_expansion(inner, quoted=False))
            else:
                break
        if self.at == start:
            raise UnparsedError("a word is missing")
        written = self.text[start : self.at]
        expands_home = re.match(r"(?:\w+=)?~", written) is not None
        defaults = re.findall(_DEFAULT, written) if "${" in written else ()
        return Word("".join(pieces), expands_home, is_pattern, tuple(inner), tuple(defaults))

    def _escape_or_expansion(self, inner: list[SimpleCommand], *, quoted: bool) -> str:
        """Return the text that an escape or an expansion leaves, and add any commands in it to `inner`."""
        if variable := _VARIABLE.match(self.text, self.at):
            self.at = variable.end()
            return f"{UNKNOWN}{variable[1] or variable[2] or ''}{UNKNOWN}"
        pair = self.text[self.at : self.at + 2]
        self.at += 2
        if pair == "\\\n":
            return ""
        if pair[0] == "\\":
            return pair if quoted and pair[1:] not in '"\\$`' else pair[1:]
        if pair == "$'" and not quoted:
            return self._ansi_c_string()
        if pair[0] == "`":
            self.at -= 1
            inner += _Parser(self._until("`"), self.depth).commands()
        elif pair == "$(" and self.text.startswith("(", self.at):
            inner += self._expansions(self._balanced("(", ")"))
        elif pair[1:] == "(" and pair[0] != '"':
            inner += self.commands(nested=True)
        elif pair == "${":
            self._descend()
            inner += self._expansions(self._balanced("{", "}"))
            self.depth -= 1
        else:
            self.at -= len(pair) - 1 or 1
            return "" if pair == '$"' and not quoted else pair[0]
        return UNKNOWN * 2

    def _balanced(self, opening: str, closing: str) -> str:
        start, count = self.at, 1
        for match in re.compile(f"[{opening}{closing}]").finditer(self.text, start):
            count += 1 if match[0] == opening else -1
            if not count:
                self.at = match.end()
                return self.text[start : match.start()]
        raise UnparsedError(f"a {closing} is missing")

    def _ansi_c_string(self) -> str:
        body = self._take(re.compile(r"(?s)(?:[^'\\]|\\.)*+'"))
        if body is None:
            raise UnparsedError("a ' is missing")
        return re.sub(_ESCAPE, _unescape, body[:-1]).replace(UNKNOWN, "")


def _unescape(escape: re.Match[str]) -> str:
    byte, code_point, octal, letter = escape.groups()
    if letter:
        return {"n": "\n", "t": "\t"}.get(letter, letter)
    return chr(int(octal, 8) if octal else int(byte or code_point, 16))


def parse(text: str, depth: int = 0) -> tuple[list[SimpleCommand], set[str]]:
    """Return the commands in order, and the names of the functions that they define."""
    if len(text) > MAX_LENGTH or UNKNOWN in text:
        raise UnparsedError(f"it has a NUL, or is longer than {MAX_LENGTH >> 20} MB")
    parser = _Parser(text, depth)
    return parser.commands(), parser.functions
