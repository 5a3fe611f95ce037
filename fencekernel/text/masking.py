"""Masks the tokens, keys and passwords in text and in argument lists."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

MASK = "[masked]"

_SECRET_WORD = (
    r"(?:passw(?:or)?d|passphrase|secret|token|api[_-]?key|access[_-]?key|private[_-]?key|_pass|_key)"
)
_VALUE = r"""(?!\[masked\])(?:"[^"\n]{1,4096}"|'[^'\n]{1,4096}'|["']?[^\s&;"']+)"""

# (words of which one must occur, pattern whose group 1 is kept). Most text has none of the words.
# Every repeat that can fail is bounded, so the cost is linear in the text.
_BY_CONTEXT = (
    (("authorization",), r"""(?i)(authorization["']?[:=] ?["']?(?:(?:bearer|basic|token) )?)[^\s"']+"""),
    (("bearer ",), r"(?i)(\bbearer )[\w.~+/=-]{8,}"),
    (("cookie:",), r"""(?i)(cookie: ?)[^\n"']+"""),
    (
        ("pass", "secret", "token", "key"),
        rf"""(?i)({_SECRET_WORD}(?:[_-][\w-]{{1,30}})?\\?["']?"""
        rf"""[ \t]{{0,8}}[=:][ \t]{{0,8}}\\?)(?![$=]){_VALUE}""",
    ),
    (("pass", "secret", "token", "key"), rf"(?i)(--[a-z-]{{0,30}}{_SECRET_WORD} )(?![$-]){_VALUE}"),
    (("signature=", "sig=", "key="), r"(?i)([?&](?:[\w-]{0,20}signature|sig|key)=)[^\s&\"']+"),
    (("curl",), r"""((?<!\S)(?:-u ?|--(?:proxy-)?user[ =])["']?[^\s:]{1,256}:)[^\s"']+"""),
    (("sshpass",), rf"(sshpass -p ?){_VALUE}"),
    (("mysql", "mariadb"), rf"((?<!\S)-p){_VALUE}"),
)
_ISSUED = (
    (("private key",), r"(?s)(-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----).+?(?=-----END|\Z)"),
    (("://",), r"(://[^\s/:@]{0,256}:)[^\s/@]{1,512}(?=@)"),
    (("akia", "asia"), r"\b(A[KS]IA|a[ks]ia(?=[a-z]{0,15}\d))(?:[A-Z0-9]{16}|[a-z0-9]{16})\b"),
    (("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_"), r"\b(gh[pousr]_|github_pat_)\w{20,}"),
    (("sk-", "glpat-", "xox", "pypi-"), r"(?<![\w-])(sk-|glpat-|xox[abeprs]-|pypi-(?=AgE))[\w-]{16,}"),
    (("npm_", "hf_", "k_live_"), r"\b(npm_|hf_|[sr]k_live_)[A-Za-z0-9]{24,}"),
    (("aiza", "ya29."), r"\b(AIza|ya29\.)[\w-]{30,}"),
)
_JWT = (("eyj",), r"(?<![\w-])(eyJ)[\w-]{8,}\.[\w-]{8,}\.[\w-]*")
_SHAPES = (*_ISSUED, _JWT)
_PATTERNS: tuple[tuple[tuple[str, ...], str], ...] = (*_SHAPES[:2], *_BY_CONTEXT, *_SHAPES[2:])
_RANDOM = r"(?=[\w+/=.~-]{0,200}\d)[\w+/=.~-]{20,512}+(?![(\[])"
_SURELY_ASSIGNED = (
    (("bearer ",), rf"(?i)(\bbearer ){_RANDOM}"),
    (
        ("pass", "secret", "token", "key"),
        rf"""(?i)({_SECRET_WORD}["']?[ \t]{{0,8}}[=:][ \t]{{0,8}}["']?){_RANDOM}""",
    ),
)
_WORDS = tuple(dict.fromkeys(word for words, _ in _PATTERNS for word in words))
_SECRET_VARIABLE = (
    r"(?i)token(?!izers|s)|secret|passw|passphrase|credential|api_?key|private_?key|access_?key"
    r"|(?:^|_)(?:key|pass|pat|auth|cookie|dsn|webhook)(?:$|_)|_pwd$|^(?:bw|op)_session"
)
_SECRET_OPTION = rf"(?i)(?:--?[a-z-]{{0,30}}|[a-z_.]{{1,30}}_){_SECRET_WORD}"


def mask(text: str, *, program: str = "") -> str:
    """Hide the tokens, keys and passwords in `text`. `program` is the command that it is an argument of."""
    folded = f"{program} {text}".lower() if program else text.lower()
    present = {word for word in _WORDS if word in folded}
    if not present:
        return text
    for words, pattern in _PATTERNS:
        if not present.isdisjoint(words):
            text = _replace(pattern, text)
    return text


def mask_tokens(text: str) -> str:
    """Hide only what is a secret by its shape, so that code and prose about tokens come through whole."""
    return _mask_by((*_SHAPES, *_SURELY_ASSIGNED), text)


def mask_issued_tokens(text: str) -> str:
    """Hide only what can be nothing but a secret. A JWT stays, since it may be a cursor."""
    return _mask_by(_ISSUED, text)


def _mask_by(patterns: Sequence[tuple[tuple[str, ...], str]], text: str) -> str:
    folded = text.lower()
    for words, pattern in patterns:
        if any(word in folded for word in words):
            text = _replace(pattern, text)
    return text


def _replace(pattern: str, text: str) -> str:
    if not (pattern.startswith("(?i)") and text.isascii()):
        return re.sub(pattern, rf"\1{MASK}", text)
    # Ignoring case is many times slower than searching a lower-cased copy, whose positions are the same.
    pieces: list[str] = []
    position = 0
    for match in re.finditer(pattern.removeprefix("(?i)"), text.lower()):
        pieces += text[position : match.end(1)], MASK
        position = match.end()
    return "".join((*pieces, text[position:]))


_mask_short = lru_cache(maxsize=8192)(mask)


def mask_name(text: str) -> str:
    """`mask` for paths and the like, which are short and come again and again."""
    return _mask_short(text) if len(text) < 256 else mask(text)


def mask_argv(argv: Sequence[str]) -> list[str]:
    """`mask` each argument, and those that only the option before them marks as secret."""
    program = argv[0].rpartition("/")[2][:32] if argv else ""
    masked = []
    for previous, word in zip(("", *argv), argv, strict=False):
        if word[:1] != "-" and (
            re.fullmatch(_SECRET_OPTION, previous) or (program, previous) == ("sshpass", "-p")
        ):
            masked.append(MASK)
        elif program == "curl" and previous in ("-u", "--user", "--proxy-user") and ":" in word:
            masked.append(f"{word.partition(':')[0]}:{MASK}")
        elif word[:1] == "-":
            masked.append(mask(word, program=program))
        else:
            masked.append(mask_name(word))
    return masked


def masked_json(value: Any) -> Any:
    """Return a copy of a JSON value with each of its strings masked."""
    if isinstance(value, dict):
        return {key: masked_json(member) for key, member in value.items()}
    if isinstance(value, list):
        return [masked_json(item) for item in value]
    return mask(value) if isinstance(value, str) else value


def is_secret_variable(name: str, value: str) -> bool:
    """Return whether an environment variable seems to hold a secret, by its name or by its value's shape."""
    is_named = re.search(_SECRET_VARIABLE, name) and value[:1] != "/" and len(value) > 4
    return bool(is_named) or mask_tokens(value) != value
