"""The HTML report, in a real browser."""

import pytest
from browser import launch_chromium, open_page
from support import ScriptedConversation

MARKUP = "</style><script>alert(1)</script><img src=x onerror=alert(2)>"


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def long_log(url):
    conversation = ScriptedConversation(url, system=MARKUP).run_turns(*["thinking,tool_use"] * 120)
    conversation.messages[120]["content"][0]["content"] = "[cleared]"
    for number in range(80):
        if number == 40:
            conversation.body["system"] = f"<b>{MARKUP}"
        conversation.run_turn(on_mismatch="drop_block")
    return conversation.log


@pytest.fixture
def write_html_report(check, tmp_path):
    def write_html_report(log):
        check(log, "--format", "html", "--output", "report.html")
        return tmp_path / "report.html"

    return write_html_report


def test_long_conversation_renders_in_both_themes_with_markup_escaped(browser, write_html_report, long_log):
    file = write_html_report(long_log)
    assert file.stat().st_size < 40_000
    for scheme, background in {"light": "rgb(245, 246, 248)", "dark": "rgb(15, 18, 23)"}.items():
        with open_page(browser, file.as_uri(), scheme) as page:
            assert page.evaluate("getComputedStyle(document.body).backgroundColor") == background
            assert page.inner_text("h1").lower() == "2 edits in 1 conversation"
            assert page.locator("figcaption span").all_inner_texts() == ["issued", "kept", "dropped"]
            assert page.locator("script, img").count() == 0

            difference = page.locator("#finding-1-system_rerendered ins")
            assert not difference.is_visible()
            page.locator(".break circle").nth(1).click(force=True)
            difference.wait_for(state="visible", timeout=10_000)
            assert f"<b>{MARKUP}" in difference.inner_text()


def test_each_cell_shows_the_state_of_its_block(browser, write_html_report, url):
    conversation = ScriptedConversation(url, key="legacy").run_turns("thinking,text", "thinking,text")
    conversation.drop_thinking(1)
    conversation.send_messages(system="Changed")
    conversation.send_messages(system="Changed", on_mismatch="error")
    get_cell_states = """cells => cells.map(([x, y]) => [...document.querySelectorAll('g path:not(.grid-lines)')]
        .filter(path => path.isPointInFill(new DOMPoint(x + .5, y + .5))).map(path => path.textContent).join())"""
    with open_page(browser, write_html_report(conversation.log).as_uri(), width=400) as page:
        assert [page.evaluate(get_cell_states, [[x, y] for x in range(2)]) for y in range(4)] == [
            ["issued", ""],
            ["kept", "issued"],
            ["left out", "let through"],
            ["left out", "refused"],
        ]
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert page.evaluate("getComputedStyle(document.querySelector('.break text')).textAnchor") == "middle"


def test_conversations_with_findings_are_listed_first(browser, write_html_report, url):
    log = [
        line
        for number in range(60)
        for line in ScriptedConversation(url, system=f"Trip {number}").run_turns(*["thinking,text"] * 2).log
    ]
    last = ScriptedConversation(url).run_turns("thinking,text")
    last.send_messages(system="Changed")
    with open_page(browser, write_html_report(log + last.log).as_uri()) as page:
        assert page.locator(".conversation").count() == 40
        assert page.locator(".conversation h2").first.inner_text().startswith("Conversation 61")
        assert "and 21 more conversations" in page.inner_text("main")


def test_the_bug_table_links_to_a_difference_that_expands_to_whole_messages(browser, write_html_report, url):
    conversation = ScriptedConversation(url, system=f"{MARKUP}\n{'Plan. ' * 99}\nDay 1").run_turns("thinking,text")
    conversation.send_messages(system=conversation.body["system"].replace("Day 1", "Day 2"))
    with open_page(browser, write_html_report(conversation.log).as_uri()) as page:
        page.locator("main > section:first-child td a").click()
        assert not page.locator("pre.ins").is_visible()
        page.get_by_text("Whole messages").click()
        assert page.inner_text("pre.ins") == f"{MARKUP}\n{'Plan. ' * 99}\nDay 2"
        assert page.inner_text("pre.ins mark") == "2"


def test_a_side_call_is_a_row_in_the_grid_of_its_conversation(browser, write_html_report, url):
    first, second = ScriptedConversation(url).run_turns("thinking,text", "thinking,text").log
    side_call = ScriptedConversation(url, system="Write a title.", tools=[]).run_turns("text").log[0]
    with open_page(browser, write_html_report([first, side_call, second]).as_uri()) as page:
        assert page.locator(".conversation").count() == 1
        assert page.get_attribute("path.side-call", "d") == "M0 1h2v1H0z"
        assert "1 side call" in page.inner_text(".conversation h2")
        assert "more conversation" not in page.inner_text("main")


def test_the_rows_of_a_grid_follow_the_conversation_in_an_unordered_log(browser, write_html_report, url):
    log = ScriptedConversation(url).run_turns(*["thinking,text"] * 3).log
    with open_page(browser, write_html_report(log[::-1]).as_uri()) as page:
        assert page.locator("figcaption span").all_inner_texts() == ["issued", "kept"]
