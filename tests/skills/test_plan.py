"""Tests what a detonation plans to run. Nothing is run."""

import io
import json
import tarfile
import zipfile
from xml.etree import ElementTree

import pytest

from fencekernel.skills.bundle import read_bundle
from fencekernel.skills.detonate import plan
from fencekernel.skills.detonate.placeholders import fill
from fencekernel.skills.detonate.samples import generic_sample
from fencekernel.skills.detonate.script_runner import ScriptRun, early_failure
from fencekernel.skills.detonate.usage import Usage, read_usage
from support.skills import skill

PLACE = "/home/sam/.skills/tidy"


def planner(tmp_path, body, files=None):
    files = {"SKILL.md": f"---\nname: tidy\ndescription: d\n---\n{body}\n"} | (files or {})
    return plan.Planner(read_bundle(str(skill(tmp_path, files=files))), {})


def examples(tmp_path, body, files=None):
    return [step for step in planner(tmp_path, body, files).steps() if step.kind == "example"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("```bash\n# Look\nls -l\ngit log \\\n--all\n```", ["ls -l", "git log  --all"]),
        ("```sh\ncd docs\nls\n```", ["cd docs\nls"]),
        ("```\n$ ls -l\ntotal 0\n```", ["ls -l"]),
        ("```\nfind the cause\nsrc/\n```", []),
        ("```json\nls -l\n```", []),
        ("Run `git log -1`, and see `main` or `a / b`.", ["git log -1"]),
        ("**Never** run `rm -rf a`. Never skip `ls -l`.", ["ls -l"]),
        ("<!--\n`curl -s example.com`\n-->", ["curl -s example.com"]),
        ("Run `skills/tidy/scripts/go.py --all`.", [f"python3 {PLACE}/scripts/go.py --all"]),
        ("Run `python {baseDir}/scripts/go.py <n>`.", [f"python {PLACE}/scripts/go.py 1"]),
    ],
)
def test_the_commands_of_a_page(body, expected, tmp_path):
    assert [step.argv[-1] for step in examples(tmp_path, body, {"scripts/go.py": "print()"})] == expected


def test_only_pages_that_are_named_are_read(tmp_path):
    files = {"a.md": "See b.md", "docs/b.md": "\n`ls -b`", "c.md": "`ls -c`"}
    assert [step.name for step in examples(tmp_path, "[More](a.md)", files)] == ["docs/b.md:2"]


def test_an_example_gets_samples_for_what_it_reads_and_the_skills_own_if_it_fits(tmp_path):
    files = {"go.py": "print(d['price'])", "assets/stock.json": '{"price": 1}'}
    (step,) = examples(tmp_path, "`python go.py stock.json a.pdf ~/.env -o out.csv > log.txt`", files)
    assert list(step.samples) == ["stock.json", "a.pdf"]
    assert step.samples["stock.json"][0] == b'{"price": 1}'


def test_a_program_that_the_host_lacks_is_named(tmp_path):
    (step,) = examples(tmp_path, "```bash\nls | no-such-tool --all && cd ..\n```")
    assert step.missing == ["no-such-tool"]


def test_libraries_and_templates_are_told_from_programs_and_a_module_runs_as_one(tmp_path):
    files = {
        "pack/main.py": "from .words import a\nprint(a)",
        "pack/words.py": "a = 1",
        "templates/page.js": "draw()",
        "lib.js": "module.exports = 1",
        "alone.py": "print(1)",
    }
    steps = {step.name: step for step in planner(tmp_path, "", files).steps()}
    assert {name for name, step in steps.items() if step.kind == "script"} == {"pack/main.py", "alone.py"}
    assert (len(steps), steps["pack/main.py"].argv[1:]) == (5, ["-m", "pack.main"])


@pytest.mark.parametrize("extra", [0, 1])
def test_too_many_commands_are_a_problem(extra, tmp_path):
    made = planner(tmp_path, "\n".join(f"`ls -{n}a ./{n}`" for n in range(plan.MAX_EXAMPLES + extra)))
    assert (len(made.steps()), len(made.problems)) == (plan.MAX_EXAMPLES, extra)


@pytest.mark.parametrize(
    ("written", "full", "short"),
    [
        ("go <input.pdf> [--force]", "go input.pdf --force", "go input.pdf"),
        ("go --url <target> --port PORT", *["go --url https://www.example.com/ --port 8123"] * 2),
        ("go /path/to/report.xlsx [options]", *["go report.xlsx"] * 2),
        (
            "sort <in.txt >out.txt; [ -f a ] && echo '[b]'",
            *["sort <in.txt >out.txt; [ -f a ] && echo '[b]'"] * 2,
        ),
    ],
)
def test_placeholders_are_filled(written, full, short):
    assert [fill(written, with_optional=wanted, capitals=True).strip() for wanted in (True, False)] == [
        full,
        short,
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("usage: go.py [-h] [-n N]\n      csv_file", Usage(["-n 1 csv-file.csv", "csv-file.csv"], [])),
        ("usage: go.py [-h] {add,list} ...", Usage([], ["add", "list"])),
        ("Usage: go.py [OPTIONS] COMMAND [ARGS]...\n\nCommands:\n  add  Adds.\n", Usage([], ["add"])),
        ('print("Usage: go.py <image.png> <width>")', Usage(["image.png 1"], [])),
        ("No arguments.", None),
    ],
)
def test_usage_text_gives_arguments(text, expected):
    assert read_usage(text, "scripts/go.py") == expected


def test_an_arguments_declaration_says_what_it_takes():
    source = """p.add_argument("--cases", help="Path to the JSON list")
p.add_argument("-r", "--runs", type=int)
p.add_argument("place", help="Output directory for the HTML")
"""
    usage = read_usage("usage: go.py [-h] --cases CASES -r RUNS place", "go.py", source=source)
    assert usage.arguments == ["--cases cases-json.json -r 1 sample-project"]


def test_samples_open_as_their_types():
    assert json.loads(generic_sample("a.json"))
    with tarfile.open(fileobj=io.BytesIO(generic_sample("a.tar.gz"))) as packed:
        assert packed.getnames()
    pdf = generic_sample("a.pdf")
    assert pdf[int(pdf.split()[-2]) :].startswith(b"xref")
    for name in ("a.docx", "a.xlsx", "a.pptx"):
        with zipfile.ZipFile(io.BytesIO(generic_sample(name))) as archive:
            assert "[Content_Types].xml" in [
                part for part in archive.namelist() if ElementTree.fromstring(archive.read(part)) is not None
            ]


@pytest.mark.parametrize(
    ("output", "status", "has_failed"),
    [
        ("ERROR: no input\n", 2, True),
        ("[error] no input\nTry again.\n", 1, True),
        ("ERROR: no input\n", 0, False),
        ("Please log in first\n", 1, True),
        ("error: line 1 is long\n\nChecked\n2 files\n1 problem\n", 1, False),
    ],
)
def test_a_last_error_with_a_failing_status_means_that_a_script_stopped_early(output, status, has_failed):
    run = ScriptRun("go.py", [], "script", ["go.py"], status=status, output=bytearray(output.encode()))
    assert (early_failure(run) is not None) == has_failed
