"""The chat page, in headless Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from scripted_model import CODE, HELLO, MARKUP, THOUGHT
from serving import Server

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium-headless-shell"))


@pytest.fixture
def visit(browser):
    """Opens a server's page, which must fetch from nowhere else and raise no error."""
    context = browser.new_context(
        viewport={"width": 1200, "height": 760}, permissions=["clipboard-read"]
    )
    page = context.new_page()
    origins, fetched, errors = [], [], []
    context.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))

    def open_page(server):
        origins.append(f"{server.url}/")
        page.goto(server.url)
        return page

    yield open_page
    context.close()
    assert not any("stolen" in url for url in fetched)
    assert all(url.startswith(tuple(origins)) for url in fetched) and not errors


def say(page, text):
    expect(page.locator("#send")).to_have_text("Send")
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".assistant").last


def test_a_real_model_answers(visit, moerun, smollm2, tmp_path):
    with Server(moerun, smollm2, "--temperature", 0, "-n", 80) as server:
        page = visit(server)
        reply = say(page, "What is the capital of France?")
        expect(reply.locator(".content")).to_contain_text("Paris")
        reply = say(page, "Write two sentences about that city.")
        expect(reply.locator(".rate")).to_have_text(re.compile(r"\d+ tokens, [\d.]+ tok/s"))
        expect(page.locator("#send")).to_have_text("Send")
        page.screenshot(path=tmp_path / "page.png")


def test_markup_stays_text(visit, server):
    page = visit(server)
    expect(say(page, f"{MARKUP} m").locator(".content")).to_have_text(MARKUP)
    expect(page.locator(".user")).to_have_text(f"{MARKUP} m")
    assert page.locator("img, b").count() == 0 and page.title() == "moerun"


def test_code_and_a_table_survive_a_reload(visit, server, tmp_path):
    page = visit(server)
    say(page, "Say hello to the world in your own words: h")
    expect(say(page, "Show me code and a table: d").locator("tr")).to_have_count(3)
    expect(page.locator("#send")).to_have_text("Send")
    page.reload()
    expect(page.locator(".assistant")).to_have_count(2)
    expect(page.locator("td.right")).to_have_text(["12", "3"])
    page.get_by_label("Copy the code").click()
    assert page.evaluate("navigator.clipboard.readText()") == CODE
    for name, width in [("wide", 1200), ("narrow", 360)]:
        page.set_viewport_size({"width": width, "height": 760})
        for part in ("html", "main"):
            assert page.locator(part).evaluate("part => part.scrollWidth <= part.clientWidth")
        page.screenshot(path=tmp_path / f"{name}.png")


def test_a_hostile_reply_runs_and_fetches_nothing(visit, server):
    page = visit(server)
    refusals = []  # Of the Content-Security-Policy, which should have nothing left to refuse.
    page.on("console", lambda message: refusals.append(message.text))
    say(page, "j")
    for _ in range(2):
        expect(page.locator(".content code")).to_contain_text("<img src=/stolen>")
        expect(page.locator(".content")).to_contain_text("<script>document.title=1</script>")
        inside = page.locator(".content *")
        tags = set(inside.evaluate_all("all => all.map(element => element.localName)"))
        assert tags <= {"p", "br", "a", "div", "span", "button", "pre", "code"}
        links = page.locator("a").evaluate_all("all => all.map(link => link.href)")
        assert links == ["http://127.0.0.1/stolen.png", "http://127.0.0.1/stolen"]
        assert page.title() == "moerun" and page.locator("[onerror]").count() == 0
        expect(page.locator("#send")).to_have_text("Send")
        page.reload()
    assert refusals == []


def sent_by(page, action):
    expect(page.locator("#send")).to_have_text("Send")
    with page.expect_request("**/v1/chat/completions") as request:
        action()
    return request.value.post_data_json


def test_settings_reach_the_request_and_survive_a_reload(visit, server, tmp_path):
    page = visit(server)
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("System prompt").fill("Be brief")
    page.get_by_label("Temperature").fill("0.25")
    page.get_by_label("Longest reply").fill("2")
    page.screenshot(path=tmp_path / "settings.png")
    page.get_by_role("button", name="Done").click()
    page.reload()
    request = sent_by(page, lambda: say(page, "e"))
    assert request["messages"][0] == {"role": "system", "content": "Be brief"}
    assert (request["temperature"], request["max_tokens"], "top_p" in request) == (0.25, 2, False)
    expect(page.locator(".rate")).to_contain_text("cut off")


def test_a_reply_is_retried_and_a_message_edited(visit, server):
    page = visit(server)
    say(page, "h")
    expect(say(page, "m").locator(".content")).to_have_text(MARKUP)
    request = sent_by(page, page.get_by_role("button", name="Retry").last.click)
    assert [message["content"] for message in request["messages"]] == ["h", HELLO, "m"]
    expect(page.locator(".content")).to_have_text([HELLO, MARKUP])
    page.once("dialog", lambda dialog: dialog.dismiss())
    page.get_by_role("button", name="Retry").first.click()
    expect(page.locator(".content")).to_have_text([HELLO, MARKUP])
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Edit").first.click()
    page.get_by_label("Edited text").fill("r")
    request = sent_by(page, page.get_by_role("button", name="Resend").click)
    assert request["messages"] == [{"role": "user", "content": "r"}]
    expect(page.locator(".content")).to_have_text(["It is four."])


def test_conversations_are_kept_apart_and_deleted(visit, server):
    page = visit(server)
    expect(say(page, "first h").locator(".content")).to_have_text(HELLO)
    page.get_by_role("button", name="New chat").click()
    expect(say(page, "endless e").locator(".content")).to_contain_text("tick tock")
    page.reload()
    expect(page.locator(".rate")).to_contain_text("stopped")
    expect(page.locator("nav .title")).to_have_text(["endless e", "first h"])
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_label("Delete endless e").click()
    page.set_viewport_size({"width": 360, "height": 760})
    page.get_by_role("button", name="Chats").click()
    page.locator("nav .title").click()
    expect(page.locator(".content")).to_have_text([HELLO])


def test_reasoning_is_apart_and_errors_show(visit, server):
    page = visit(server)
    expect(say(page, "r").locator(".reasoning")).to_have_text(THOUGHT)
    say(page, "h" * 5000)
    expect(page.get_by_role("alert")).to_contain_text("prompt is too long")
    expect(page.locator(".user")).to_have_text(["r"])
    expect(page.get_by_label("Message")).to_have_value("h" * 5000)


def test_a_key_is_asked_for_and_a_reply_can_be_stopped(visit, moerun, scripted):
    with Server(moerun, scripted, "--device", "reference", "--api-key", "secret") as server:
        page = visit(server)
        page.get_by_label("API key").fill("secret")
        expect(say(page, "e").locator(".content")).to_contain_text("tick tock")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".rate")).to_contain_text("stopped")
        expect(page.locator("#send")).to_have_text("Send")
        expect(page.locator("#model")).to_have_text("scripted")
