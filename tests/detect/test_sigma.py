import base64
from collections import defaultdict

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from fencekernel.detect.fields.table import FIELDS
from fencekernel.detect.sigma.condition import compile_detection
from fencekernel.detect.sigma.values import index_key
from support import cli
from support.story import Story

AUDITD = {"logsource": {"product": "linux", "service": "auditd"}}
NAMES = {name: name for name in FIELDS}
EVENT = {
    "Image": "/usr/bin/Curl",
    "CommandLine": "curl -s a*b C:\\x",
    "DestinationIp": "10.1.2.3",
    "DestinationPort": 443,
    "Initiated": True,
}


def holds(detection, **fields):
    event = defaultdict(lambda: None, EVENT | fields)
    return compile_detection(detection, NAMES, set()).holds(event | {"Keywords": event["CommandLine"]})


@pytest.mark.parametrize(
    ("key", "yes", "no"),
    [
        ("Image", "/usr/bin/curl", "curl"),
        ("Image", ["x", "/usr/*/c?rl"], "/usr/?/curl"),
        ("Image|cased", "*Curl", "*curl"),
        ("Image|endswith", "/curl", "/url"),
        ("Image|startswith", "/usr", "/bin"),
        ("CommandLine|contains", "a\\*b", "curl\\*"),
        ("CommandLine|contains", "C:\\x", "[c]"),
        ("CommandLine|contains|all", ["-s", "curl"], ["-s", "wget"]),
        ("Image|re", "C.rl$", "curl"),
        ("Image|re|i", "curl", "^curl"),
        ("DestinationIp|cidr", "10.0.0.0/8", "::/0"),
        ("DestinationPort", [80, 443], 44),
        ("DestinationPort|gte", 443, 444),
        ("Initiated", "true", "false"),
        ("User", None, ""),
        ("Image|exists", True, False),
        ("Image|neq", "x", "*curl"),
        ("Image|fieldref", "Image", "CommandLine"),
        ("|all", ["curl", "-s"], ["curl", "-x"]),
    ],
)
def test_modifiers(key, yes, no):
    assert [holds({"s": {key: value}, "condition": "s"}) for value in (yes, no)] == [True, False]


@pytest.mark.parametrize("lead", ["", "a", "ab"])
def test_base64offset(lead):
    detection = {"s": {"CommandLine|base64offset|contains": "/dev/tcp"}, "condition": "s"}
    encodings = (base64.b64encode(f"{lead}{text}!".encode()).decode() for text in ("/dev/tcp", "/dev/udp"))
    assert [holds(detection, CommandLine=each) for each in encodings] == [True, False]


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("yes1 or no1 and no2", True),
        ("(yes1 or no1) and no2", False),
        ("not no1 and not yes1", False),
        ("all of yes*", True),
        ("1 of no*", False),
        ("all of them", False),
        ("1 of them and not 1 of no*", True),
        (["no1", "yes2"], True),
    ],
)
def test_conditions(condition, expected):
    searches = {
        "yes1": {"Image": "*curl"},
        "yes2": ["-s"],
        "no1": [{"Image": "a"}, {"Image": "b"}],
        "no2": {"Image": "*", "User": "a"},
    }
    assert holds(searches | {"condition": condition}) == expected


@given(
    st.sampled_from(["", "|endswith", "|contains"]),
    st.lists(st.text("aB/*\\", max_size=3), min_size=1),
    st.text("aAb/\\", max_size=4),
)
def test_the_index_never_hides_a_match(modifier, values, actual):
    predicate = compile_detection({"s": {f"Image{modifier}": values}, "condition": "s"}, NAMES, set())
    assert (
        not (predicate.holds({"Image": actual}) and predicate.guard)
        or ("Image", index_key(actual)) in predicate.guard
    )


def rule(name, category="process_creation", **detection):
    detection = {"s": detection, "condition": "s"}
    return {
        "title": name,
        "name": name,
        "author": "A. Author",
        "logsource": {"product": "linux", "category": category},
        "detection": detection,
    }


def correlation(kind, rules, **more):
    return {
        "title": "together",
        "correlation": {"type": kind, "rules": rules, "group-by": ["ToolCallId"], "timespan": "10s"} | more,
    }


def findings(folder, documents, *calls):
    (folder / "rules").mkdir(exist_ok=True)
    (folder / "rules/mine.yml").write_text(yaml.safe_dump_all(documents))
    story = Story(folder)
    for programs in calls:
        with story.script() as script:
            for program in programs.split():
                story.log.wait(60) if program == "pause" else script.run(program)
    return story.report("--rules", folder / "rules")["findings"]


def test_a_users_rule_sees_our_fields_and_keeps_its_author(tmp_path):
    mine = rule(
        "mine",
        **{"Image|endswith": "/id", "ParentImage|endswith": "/python3", "ToolName": "Bash", "Named": False},
    )
    (found,) = findings(tmp_path, [mine], "ls id")
    assert (found["rule"], found["author"], found["resource"]) == ("mine", "A. Author", "/usr/bin/id")
    for form in ("text", "markdown", "html", "sarif", "ocsf"):
        assert (
            "A. Author"
            in cli.run(
                "correlate",
                *tmp_path.glob("*.jsonl"),
                tmp_path / "audit.log",
                "--rules",
                tmp_path / "rules",
                "--format",
                form,
            ).out
        )


@pytest.mark.parametrize(
    ("combined", "fires", "quiet"),
    [
        (correlation("temporal_ordered", ["a", "b"]), ["id ls w"], [["w id"], ["id pause w"], ["id", "w"]]),
        (correlation("temporal", ["a", "b"]), ["w id"], [["id id"], ["w pause id"]]),
        (
            correlation("event_count", ["a", "b"], condition={"gte": 3}),
            ["id id id"],
            [["id id"], ["id id pause id"]],
        ),
        (correlation("event_count", ["a", "b"], condition={"lt": 2}), ["id"], [["id w"]]),
        (
            correlation("value_count", ["a", "b"], condition={"gt": 1, "field": "Image"}),
            ["id w"],
            [["id id"]],
        ),
    ],
)
def test_correlations(combined, fires, quiet, tmp_path):
    documents = [rule("a", Image="/usr/bin/id"), rule("b", Image="/usr/bin/w"), combined]
    assert [each["rule"] for each in findings(tmp_path, documents, *fires)] == ["together"]
    assert [findings(tmp_path, documents, *calls) for calls in quiet] == [[]] * len(quiet)


@pytest.mark.parametrize(
    ("document", "reason"),
    [
        (rule("r", Imag="x"), "did you mean 'Image'"),
        (rule("r", **{"Image|windash": "x"}), "'windash'"),
        (rule("r", **{"Image|re": "("}), "regular expression"),
        (rule("r", Image="x") | {"logsource": {"product": "linux", "service": "sshd"}}, "reads sshd"),
        (rule("r", type="TTY") | AUDITD, "type of record"),
        (rule("r", type="SYSCALL", SYSCALL="mknod") | AUDITD, "syscall"),
        (rule("r", Image="x") | {"logsource": {"product": "windows"}}, "windows"),
        (rule("r") | {"detection": {"s": ["x"], "condition": "s | count() > 3"}}, "aggregation"),
        (rule("r") | {"detection": {"s": ["x"], "condition": "s and t"}}, "'t'"),
        (rule("secret-read", Image="x"), "already"),
        (correlation("value_sum", ["secret-read"]), "type"),
        (correlation("temporal", ["missing"]), "'missing'"),
    ],
)
def test_an_unsupported_rule_is_named(document, reason, tmp_path):
    (tmp_path / "r.yml").write_text(yaml.safe_dump(document))
    checked = cli.run("rules", "check", tmp_path)
    assert checked.status == 1 and "r.yml:1:" in checked.out and reason in checked.out
    assert any(
        gap["kind"] == "rule" and reason in gap["message"]
        for gap in Story(tmp_path).report("--rules", tmp_path)["gaps"]
    )


def test_check_passes_good_rules_and_refuses_broken_yaml(tmp_path):
    assert cli.run("rules", "check", cli.SAMPLES / "rules").status == 0
    (tmp_path / "r.yml").write_text("title: a\ndetection: [\n")
    assert (
        cli.run("rules", "check", tmp_path).status,
        Story(tmp_path).correlate("--rules", tmp_path).status,
    ) == (2, 2)


_VALUES = st.sampled_from(["a", "b", None])
_CONDITIONS = st.recursive(
    st.sampled_from(["one", "two", "both", "1 of them", "all of them"]),
    lambda part: (
        st.builds("not ({})".format, part)
        | st.builds("({} {} {})".format, part, st.sampled_from(["and", "or"]), part)
    ),
    max_leaves=5,
)


@given(
    _CONDITIONS,
    st.fixed_dictionaries({"Kind": _VALUES, "Area": _VALUES}),
    st.sets(st.sampled_from(["Kind", "Area"])),
)
def test_a_rule_that_is_simplified_for_known_fields_gives_the_same_answer(condition, event, known):
    searches = {"one": {"Kind": "a"}, "two": {"Area": ["b", None]}, "both": {"Kind|neq": "b", "Area": "a"}}
    whole = compile_detection(searches | {"condition": condition}, NAMES, set())
    rest = whole.given({name: event[name] for name in known})
    # It must not look at the known fields again.
    assert rest.holds({name: event[name] for name in event.keys() - known}) == whole.holds(event)
    if whole.holds(event) and rest.guard:
        assert any((name, index_key(value)) in rest.guard for name, value in event.items() if value)
