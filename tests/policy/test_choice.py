import pytest

from fencekernel.model.errors import InputError
from fencekernel.policy.choice import choose_manifest, refuse_quarantined, refuse_wide_workspace
from fencekernel.policy.decisions import Decisions, changing_decisions
from fencekernel.policy.extends import with_bases
from fencekernel.policy.manifest import read_manifest

USERS = "home/.config/fencekernel/manifest.yaml"


def chosen(project):
    warnings, home = [], str(project.home)
    manifest = choose_manifest(str(project.work), home, Decisions(home), warnings.append)
    return manifest["name"][0].text, "".join(warnings)


def decide_about(project, kind):
    manifest = with_bases(read_manifest(str(project.work / "manifest.yaml")), str(project.home))
    with changing_decisions(str(project.home)) as decisions:
        getattr(decisions, kind)[manifest.source] = manifest.digest


def test_the_projects_counts_only_with_the_accepted_content_of_it_and_its_bases(project):
    assert chosen(project) == ("work", "")
    project.write(
        {USERS: "name: mine", "work/manifest.yaml": "name: ours\nextends: base.yaml", "work/base.yaml": "{}"}
    )
    name, warning = chosen(project)
    assert name == "mine" and "you have not accepted it" in warning
    decide_about(project, "accepted")
    assert chosen(project) == ("ours", "")
    project.write({"work/base.yaml": "runtimes: [developer]"})
    name, warning = chosen(project)
    assert name == "mine" and "has changed" in warning


def test_another_tools_file_is_passed_over_and_a_mistake_in_an_accepted_one_is_not(project):
    project.write({"work/manifest.yaml": "kind: Deployment"})
    assert chosen(project)[0] == "work"
    project.write({"work/manifest.yaml": "name: ours"})
    decide_about(project, "accepted")
    project.write({"work/manifest.yaml": "name: ours\nruntime: [python]"})
    with pytest.raises(InputError, match=r"manifest.yaml:2"):
        chosen(project)


def test_a_users_manifest_with_no_name_adds_to_the_default(project):
    project.write({USERS: "capabilities: {filesystem: {read: [~/notes/**]}}"})
    manifest = choose_manifest(str(project.work), str(project.home), Decisions(str(project.home)), print)
    assert [entry.text for entry in manifest["runtimes"] + manifest["read"]] == ["developer", "~/notes/**"]


def test_a_quarantine_follows_the_path_and_the_content(project):
    project.write({"work/manifest.yaml": "name: bad", "copy.yaml": "name: bad", "other.yaml": "name: good"})
    decide_about(project, "quarantined")
    project.write({"work/manifest.yaml": "name: edited"})
    decisions = Decisions(str(project.home))
    refuse_quarantined(read_manifest(str(project.root / "other.yaml")), "/", decisions)
    for name in ("work/manifest.yaml", "copy.yaml"):
        with pytest.raises(InputError, match="is quarantined"):
            refuse_quarantined(read_manifest(str(project.root / name)), "/", decisions)


def test_the_agent_cannot_write_the_decisions(project):
    policy = project.compile(filesystem={"write": ["~/**"]})
    assert policy.decide("write", "~/.config/other/a") and not policy.decide(
        "write", Decisions(str(project.home)).path
    )


@pytest.mark.parametrize("workspace", ["/", "/home", "/home/kim", "/root", "/data", "/data/sam"])
def test_a_home_is_no_default_workspace(workspace):
    refuse_wide_workspace("/data/sam/widget", "/data/sam")
    with pytest.raises(InputError, match="too wide"):
        refuse_wide_workspace(workspace, "/data/sam")
