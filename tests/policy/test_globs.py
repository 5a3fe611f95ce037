import re
import shutil
import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from fencekernel.policy import aare, globs
from fencekernel.policy.globs import Exclusion, Matcher
from support import cli

AWKWARD = " \"'\\[]{},^@#$!-.()|+=;:&~`é日\u202ex41"
names = st.text(
    st.sampled_from(AWKWARD + "*?") | st.characters(codec="utf-8", exclude_characters="/\0"),
    min_size=1,
    max_size=8,
)
small_names = st.text("ab-]\\é", min_size=1, max_size=2)
paths = st.lists(small_names, min_size=1, max_size=4).map(lambda parts: "/" + "/".join(parts))
patterns = st.lists(small_names | st.sampled_from(["*", "**", "a*", "*b", "?"]), min_size=1, max_size=4).map(
    lambda parts: "/" + "/".join(parts)
)


def matches(glob_list, path):
    return bool(Matcher(glob_list).matches(path))


def parsers_reading(glob_list):
    """Return the regular expressions that the real parser makes of the rules."""
    parser = cli.need(shutil.which("apparmor_parser", path="/usr/sbin:/sbin"), "apparmor")
    profile = "profile p {\n" + "".join(f"  {aare.quoted(glob)} r,\n" for glob in glob_list) + "}\n"
    done = subprocess.run([parser, "-QKq", "--dump=rule-exprs"], input=profile.encode(), capture_output=True)
    assert done.returncode == 0, (profile, done.stderr)
    found = re.findall(rb"(?ms)^rule: (/.*?)  ->  /", done.stderr)
    assert len(found) <= len(glob_list)
    # In its dialect ? is an ordinary character.
    return [re.compile(expression.replace(b"?", b"\\?"), re.DOTALL) for expression in found]


def test_wildcards():
    for pattern, yes, no in [
        ("/a/*", "/a/b", "/a/b/c"),
        ("/a/*", "/a/.b", "/a/"),
        ("/a/**", "/a/b/c", "/ab"),
        ("/a/**/c", "/a/c", "/a/bc"),
        ("/a/*.py", "/a/b.py", "/a/b/c.py"),
        ("/a?", "/ab", "/a/"),
        ("/[ab]", "/[ab]", "/a"),
        ("/{a,b}", "/{a,b}", "/a"),
    ]:
        assert (matches([globs.parse(pattern)], yes), matches([globs.parse(pattern)], no)) == (True, False), (
            pattern
        )


@given(names)
def test_any_name_reaches_the_real_parser_as_itself(name):
    (expression,) = parsers_reading([globs.literal(f"/x/{name}/y")])
    assert expression.fullmatch(f"/x/{name}/y".encode())
    assert not any(
        expression.fullmatch(f"/x/{other}/y".encode())
        for other in (name + "z", "z" + name[1:] + "z", "", "A")
        if other != name
    )


@given(
    patterns, st.lists(st.builds(Exclusion, paths, st.booleans()), max_size=3), st.lists(paths, max_size=20)
)
def test_subtraction_removes_the_holes_and_nothing_else(pattern, holes, tried):
    glob = globs.parse(pattern)
    for path in tried + [hole.path + ending for hole in holes for ending in ("", "a", "/a")]:
        in_hole = any(path.startswith(hole.path) if hole.tree else path == hole.path for hole in holes)
        assert matches(globs.subtract(glob, holes), path) == (matches([glob], path) and not in_hole)


@settings(max_examples=100)
@given(
    patterns,
    st.lists(st.builds(Exclusion, paths, st.booleans()), max_size=2),
    st.lists(paths, min_size=10, max_size=30),
)
def test_the_real_parser_reads_patterns_as_we_do(pattern, holes, tried):
    parts = globs.subtract(globs.parse(pattern), holes)
    expressions = parsers_reading(parts)
    for path in (
        tried
        + [path + "/" for path in tried]
        + [hole.path + ending for hole in holes for ending in ("", "a")]
    ):
        assert any(each.fullmatch(path.encode()) for each in expressions) == matches(parts, path), path
