import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium")
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def server(serving, model):
    with serving(model, key="sesame", n_gpu_layers=0) as running:
        yield running


@pytest.fixture(scope="module")
def page(server):
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=flags).new_page()
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(f"http://127.0.0.1:{server.port}/")
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill("sesame")
        page.get_by_text("Unlock").click()
        expect(page.locator("#model")).to_have_text(server.source.checkpoint.name)
        yield page
        assert not faults


def ask(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    return page.locator(".assistant").last


def test_a_chat_stays_text_and_the_picture_moves(page, script):
    script(f"<think>{MARKUP}</think>{MARKUP}")
    answer = ask(page, MARKUP)
    expect(answer.locator("small")).to_contain_text("tokens")
    expect(answer.locator(".content")).to_have_text(MARKUP)
    expect(answer.locator("details")).to_contain_text(MARKUP)
    assert page.locator("#log img, #log b").count() == 0
    expect(ask(page, "ki").locator("small")).to_contain_text(re.compile(r"\([1-9]\d+ cached"))
    for figure in ("#disk b", "#from-disk"):
        expect(page.locator(figure)).to_have_text(re.compile(r"[\d.]+ [kM]B"))
    for trace in ("#link polyline", "#yield polyline"):
        expect(page.locator(trace)).to_have_attribute("points", re.compile(r",0\.05"))


def test_stop_ends_the_answer_on_the_server(page, server, gate):
    answer = ask(page, "ba")
    server.wait_for_answers(1)
    page.get_by_text("Stop", exact=True).click()
    expect(answer).to_contain_text("Stopped.")
    server.wait_for_answers(0)


def test_an_error_shows_and_gives_the_message_back(page):
    expect(ask(page, "7" * 2000).locator(".fault")).to_contain_text("1024 tokens")
    expect(page.get_by_label("Message")).to_have_value("7" * 2000)


def test_the_policy_forbids_writing_markup(page):
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.querySelector('#log').innerHTML = '<b>bold</b>'")
