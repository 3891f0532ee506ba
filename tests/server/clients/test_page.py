"""The chat page, in headless Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from scripted_model import MARKUP, THOUGHT
from serving import Server

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium-headless-shell"))


@pytest.fixture
def visit(browser):
    """Opens a server's page, which must fetch from nowhere else and raise no error."""
    page = browser.new_page(viewport={"width": 800, "height": 560})
    origins, fetched, errors = [], [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))

    def open_page(server):
        origins.append(f"{server.url}/")
        page.goto(server.url)
        return page

    yield open_page
    page.close()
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


def test_reasoning_is_apart_and_errors_show(visit, server):
    page = visit(server)
    expect(say(page, "r").locator(".reasoning")).to_have_text(THOUGHT)
    expect(say(page, "h" * 5000).locator(".error")).to_contain_text("prompt is too long")
    expect(page.get_by_label("Message")).to_have_value("h" * 5000)


def test_a_key_is_asked_for_and_a_reply_can_be_stopped(visit, moerun, scripted):
    with Server(moerun, scripted, "--device", "reference", "--api-key", "secret") as server:
        page = visit(server)
        page.get_by_label("API key").fill("secret")
        expect(say(page, "e").locator(".content")).to_contain_text("tick tock")
        page.get_by_text("Stop").click()
        expect(page.locator("#send")).to_have_text("Send")
        expect(page.locator("#model")).to_have_text("scripted")
