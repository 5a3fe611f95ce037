"""The HTML report in a real browser."""

import pytest
from playwright.sync_api import expect

from support import cli
from support.auditlog import HOME
from support.story import Story


@pytest.fixture
def show(browser, tmp_path):
    page, trouble = browser.new_page(), []
    page.on(
        "request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url)
    )
    for happening in ("console", "pageerror", "dialog"):
        page.on(happening, trouble.append)

    def show(result):
        (tmp_path / "report.html").write_text(result.out)
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield show
    page.close()
    assert trouble == []


def test_findings_lead_to_calls_events_and_records(show):
    page = show(
        cli.run(
            "correlate",
            cli.SAMPLES / "theft/claude.jsonl",
            cli.SAMPLES / "theft/audit.log.gz",
            "--format",
            "html",
        )
    )
    page.select_option("#severity", "critical")
    expect(page.locator(".finding:visible")).to_have_count(1)
    lane = page.locator(".lane", has=page.locator(".mark"))
    expect(lane.locator(".tree")).to_contain_text("connected to 192.0.2.80:8080")
    lane.locator(".mark.high").dispatch_event("click")
    expect(page.locator(".finding.high .chain")).to_be_visible()
    lane.locator("button").click()
    page.select_option("#kind", "connect")
    page.fill("#event-text", "192.0.2")
    page.click("tr.event")
    expect(page.locator("tr.records")).to_contain_text("type=SOCKADDR")


def test_hostile_text_is_shown_and_not_run(show, hostile):
    page = show(hostile.correlate("--format", "html"))
    page.fill("#event-text", ".ssh")
    page.click("tr.event")
    expect(page.locator("tr.records")).to_contain_text("[masked]")
    expect(page.locator("#rows")).to_contain_text("<img src=x")
    expect(page.locator("#findings")).to_contain_text("<img src=x")
    assert page.locator("img").count() == 0


@pytest.mark.integration
def test_a_hundred_thousand_events_can_be_searched(show, tmp_path):
    story = Story(tmp_path)
    for call in range(100):
        with story.script() as script:
            for number in range(1000):
                script.read(f"src/{call}/{number}.py")
    with story.script() as script:
        script.read(f"{HOME}/.ssh/id_rsa")
    page = show(story.correlate("--format", "html"))
    expect(page.locator("#event-count")).to_contain_text("1 to 200 of 100")
    assert page.locator("*").count() < 10_000
    page.fill("#event-text", "src/77/123.py")
    page.click("tr.event")
    expect(page.locator("tr.records")).to_contain_text('name="src/77/123.py"')


def test_a_tree_shows_the_flagged_read_as_its_finding_does(show, tmp_path):
    story = Story(tmp_path)
    with story.script() as script:
        script.read(f"{HOME}/.ssh/id_rsa")
        script.connect(("192.0.2.9", 443), result=-115)
    page = show(story.correlate("--format", "html"))
    expect(page.locator(".finding.high > summary")).to_contain_text("2027-01-15 08:00:04 UTC, session 1111")
    expect(page.locator(".tree .flagged.high")).to_contain_text(f"read {HOME}/.ssh/id_rsa high confidence")
    expect(page.locator(".tree .flagged.critical")).to_contain_text(
        "began connecting to 192.0.2.9:443 medium"
    )
    assert "connected to" not in page.locator(".tree").first.inner_text()
