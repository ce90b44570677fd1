"""The chat page in a real browser, against a real server behind a relay that can fail."""

import json
import re
import shutil
import threading
from contextlib import ExitStack, closing

import pytest
from playwright.sync_api import expect, sync_playwright
from support.relay import Relay

from noria.cli import saved_chat
from noria.protocol.errors import ApiError
from noria.server.errors import error_response

CHROMIUM = shutil.which("chromium")
CHAT = "**/v1/chat/completions"
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"
PHONE = {"viewport": {"width": 360, "height": 560}, "is_mobile": True, "has_touch": True}

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def server(serving, model):
    with serving(model, key="sesame", n_gpu_layers=0, draft_nodes=4) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    """Not for the session: Playwright keeps an event loop running in the main thread."""
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP lan.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def relay(server):
    with closing(Relay(server.port)) as relay:
        yield relay


@pytest.fixture
def visit(browser, relay, script):
    """Opens the page in a fresh profile. No script may fail, and nothing may go elsewhere."""
    faults = []
    script("ba de")

    def open_page(key="sesame", host="127.0.0.1", port=relay.port, **options):
        context, home = browser.new_context(**options), f"http://{host}:{port}/"
        stack.callback(context.close)
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("request", lambda each: each.url.startswith(home) or faults.append(each.url))
        page = context.new_page()
        page.sent = []
        page.on("request", lambda r: "/chat/" in r.url and page.sent.append(r.post_data_json))
        page.goto(home)
        if key:
            page.get_by_label("Remember it").check()
            unlock(page, key)
            expect(page.locator("#state")).to_have_text("Live")
        return page

    with ExitStack() as stack:
        yield open_page
    assert not faults


@pytest.fixture
def page(visit):
    return visit()


def click(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def box(page):
    return page.get_by_label("Message", exact=True)


def unlock(page, key):
    page.get_by_label("API key").fill(key)
    click(page, "Unlock")


def send(page, text):
    box(page).fill(text)
    with page.expect_request(CHAT):
        click(page, "Send")
    return page.locator(".assistant").last


def ask(page, text):
    answer = send(page, text)
    settle(page)
    return answer


def settle(page):
    expect(page.locator("#send")).to_be_enabled()


def expect_turns(page, *texts):
    expect(page.locator("#log .content")).to_have_text(list(texts))


def last_sent(page):
    return [message["content"].strip() for message in page.sent[-1]["messages"]]


def configure(page, **fields):
    click(page, "Settings")
    for name, value in fields.items():
        page.locator(f"[name={name}]").fill(value)
    click(page, "Save")


def reply_with(page, *chunks, is_done=True):
    """The next request gets these chunks, in place of the server's."""
    events = [*map(json.dumps, chunks), *(["[DONE]"] if is_done else [])]
    body = "".join(f"data: {event}\n\n" for event in events)
    page.route(CHAT, lambda to: to.fulfill(content_type="text/event-stream", body=body), times=1)


def said(text, finish_reason="stop"):
    return {"choices": [{"delta": {"content": text}, "finish_reason": finish_reason}]}


@pytest.fixture
def step(server, monkeypatch):
    """`step(n)` lets n more passes run, and the one after them waits."""
    allowed, forward = threading.Semaphore(0), server.engine.model.forward

    def held(*arguments, **options):
        assert allowed.acquire(timeout=60)
        return forward(*arguments, **options)

    monkeypatch.setattr(server.engine.model, "forward", held)
    yield allowed.release
    allowed.release(10_000)
    server.wait_for_answers(0)


def test_a_reload_keeps_the_chat_and_half_a_message(page):
    ask(page, "ki")
    box(page).fill("half a mess")
    page.reload()
    expect_turns(page, "ki", "ba de")
    expect(box(page)).to_have_value("half a mess")
    expect(ask(page, "mo").locator(".status")).to_contain_text(re.compile(r"\([1-9]\d* cached"))
    assert last_sent(page) == ["ki", "ba de", "mo"]


def test_a_reload_during_prefill_gives_the_message_back(page, server, gate):
    send(page, "ki")
    server.wait_for_answers(1)
    page.reload()
    expect(box(page)).to_have_value("ki")
    expect_turns(page)


def test_a_reload_during_an_answer_keeps_its_start(page, script, step):
    script("ba de ki mo ru sa")
    step(1)
    expect(send(page, "ki").locator(".content")).to_contain_text("b")
    page.reload()
    expect(page.locator(".assistant")).to_contain_text(re.compile("b.*(Unfinished|Cut off)", re.S))


@pytest.mark.parametrize("host", ["127.0.0.1", "lan.test"])
def test_markdown_is_formatted_and_its_code_can_be_copied(visit, script, host):
    """The second host is no secure context, so the browser gives it no clipboard API."""
    page = visit(host=host)
    script("- one\n- two\n\n|a|b|\n|-|-|\n|1|2|\n\n```py\nif a < b:\n  f()\n```\n\nDone.")
    answer = ask(page, "ki")
    # Formatting lags behind the stream, and until then the code may end with half of its fence.
    expect(answer.locator("p", has_text="Done.")).to_be_visible()
    expect(answer.locator("li")).to_have_text(["one", "two"])
    expect(answer.locator("td")).to_have_text(["1", "2"])
    expect(answer.locator("pre")).to_contain_text("f()")
    click(answer.locator(".code"), "Copy")
    expect(answer.locator(".code button")).to_have_text("Copied")
    box(page).press("Control+v")
    expect(box(page)).to_have_value("if a < b:\n  f()")


def test_a_models_output_runs_and_fetches_nothing(page, script):
    fetched = []
    page.on("request", lambda request: fetched.append(request.resource_type))
    script(f"<think>{MARKUP}</think>{MARKUP} ![cat](http://x.invalid/c) [go](javascript:f())")
    answer = ask(page, MARKUP)
    expect(answer.locator(".markdown")).to_have_text(f"{MARKUP} [image: cat] [go](javascript:f())")
    expect(answer.locator(".reasoning")).to_contain_text(MARKUP)
    expect(page.locator("#chat-list")).to_contain_text(MARKUP)
    assert page.locator("img, #log b, #chat-list b").count() == 0
    assert set(fetched) == {"fetch"}


def test_the_policy_forbids_writing_markup_and_loading_images(page):
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.querySelector('#log').innerHTML = '<b>bold</b>'")
    blocked = """() => new Promise(done => {
        addEventListener("securitypolicyviolation", e => e.blockedURI.includes("health") && done(true));
        new Image().src = "health";
        setTimeout(done, 5000, false);
    })"""  # noqa: E501
    assert page.evaluate(blocked)


def test_text_that_cannot_be_formatted_is_shown_whole(page):
    reply_with(page, said(">" * 200 + " deep"))
    expect(ask(page, "ki").locator(".plain")).to_contain_text(re.compile(">{200} deep.*complex"))


def test_a_wrong_key_gets_a_message_and_a_pasted_one_works(visit):
    page = visit(key=None)
    message = page.locator("#key-message")
    expect(message).to_contain_text("needs its API key")
    unlock(page, "wrong")
    expect(message).to_contain_text("key is wrong")
    unlock(page, "sésame")
    expect(message).to_contain_text("not a key")
    unlock(page, " sesame ")
    expect(message).to_be_hidden()
    page.reload()
    ask(page, "ki")
    expect_turns(page, "ki", "ba de")
    assert "sesame" not in page.evaluate("JSON.stringify(localStorage)")


def test_a_double_click_on_send_gives_one_answer(page, server, gate):
    box(page).fill("ki")
    page.locator("#send").dblclick(delay=60)
    server.wait_for_answers(1)
    gate.set()
    expect(page.locator(".status")).to_contain_text("tokens")
    expect_turns(page, "ki", "ba de")
    assert len(page.sent) == 1


def test_enter_sends_and_shift_enter_does_not(page):
    for key in ("k", "Shift+Enter", "i", "Enter"):
        box(page).press(key)
    expect_turns(page, "k i", "ba de")
    assert last_sent(page) == ["k\ni"]


def test_stop_ends_the_answer_on_the_server_and_keeps_its_start(page, server, script, step):
    script("ba de ki mo ru sa")
    step(1)
    answer = send(page, "ki")
    expect(answer.locator(".content")).to_contain_text("b")
    click(page, "Stop")
    expect(answer).to_contain_text("Stopped.")
    server.wait_for_answers(0)


@pytest.mark.parametrize(
    ("mode", "message"),
    [("dead", "cannot reach the server"), ("unavailable", "is unavailable (HTTP 503)")],
)
def test_a_server_that_is_away_gets_a_plain_message_and_retry(page, relay, mode, message):
    relay.become(mode)
    ask(page, "ki")
    expect(page.locator("#notice")).to_contain_text(message)
    expect(page.locator("#state")).to_have_text("Offline")
    expect(page.locator("#speed")).to_have_text("unknown")
    relay.become("pass")
    click(page, "Retry")
    expect_turns(page, "ki", "ba de")
    expect(box(page)).to_have_value("")
    expect(page.locator("#notice")).to_be_hidden()
    expect(page.locator("#state")).to_have_text("Live")


def test_a_frozen_server_does_not_look_alive(page, relay):
    page.clock.install()
    relay.become("frozen")
    answer = send(page, "ki")
    page.clock.fast_forward(10_000)
    expect(answer).to_contain_text("has sent nothing for")
    expect(page.locator("#state")).to_have_text("Not responding")
    expect(page.locator("#trouble")).to_be_in_viewport()
    relay.become("pass")
    expect_turns(page, "ki", "ba de")
    expect(page.locator("#state")).to_have_text("Live")


def test_a_model_that_is_loading_is_no_fault(page):
    page.clock.install()
    page.route(CHAT, lambda route: None)
    answer = send(page, "ki")
    page.clock.fast_forward(10_000)
    expect(answer).to_contain_text("Waiting for the model to load")
    click(page, "Stop")
    expect(box(page)).to_have_value("ki")
    expect_turns(page)


def test_only_three_chats_are_answered_at_once(page, server, gate):
    for text in ("ki", "mo", "ru"):
        send(page, text)
        click(page, "New chat")
    box(page).fill("sa")
    click(page, "Send")
    expect(page.locator("#notice")).to_contain_text("3 other chats")
    gate.set()
    expect(page.locator("#chat-list .answering")).to_have_count(0)
    click(page, "Retry")
    expect_turns(page, "sa", "ba de")


def test_a_growing_answer_leaves_the_readers_place_and_selection(page, script, step):
    script("ba\n\n" * 40 + "ki de mo ru sa " * 20)
    step(1)
    answer = send(page, "ki")
    while answer.locator("p").count() < 30:
        step(1)
        page.wait_for_timeout(50)
    expect(answer.locator("p").last).to_be_in_viewport()
    page.mouse.move(600, 300)
    page.mouse.wheel(0, -10_000)
    answer.locator("p").first.select_text()
    expect(answer.locator("p").last).not_to_be_in_viewport()
    step(1000)
    expect(answer.locator("p").last).to_contain_text("ki de mo ru sa " * 19)
    settle(page)
    expect(answer.locator("p").first).to_be_in_viewport()
    assert page.evaluate("String(getSelection())") == "ba"


def test_a_login_page_in_place_of_an_answer_gets_a_plain_message(page):
    page.route(CHAT, lambda route: route.fulfill(content_type="text/html", body="<h1>Log in</h1>"))
    ask(page, "ki")
    expect(page.locator("#notice")).to_contain_text("not noria's")


def test_a_full_queue_says_when_to_retry(page):
    full = error_response(ApiError(429, "The queue is full.", code="queue_full"))
    reply = {"status": 429, "headers": dict(full.headers), "body": full.body}
    page.route(CHAT, lambda route: route.fulfill(**reply), times=1)
    ask(page, "ki")
    expect(page.locator("#notice")).to_contain_text("Try again in 5 seconds")
    click(page, "Retry")
    expect_turns(page, "ki", "ba de")


def test_after_a_failed_turn_what_is_on_screen_is_what_is_sent(page, server, monkeypatch):
    ask(page, "ki")
    with monkeypatch.context() as patch:
        patch.setattr(server.engine.model, "forward", lambda *_, **__: 1 / 0)
        ask(page, "mo")
    expect(page.locator("#notice")).to_contain_text("The server failed")
    expect(box(page)).to_have_value("mo")
    ask(page, "ru")
    expect_turns(page, "ki", "ba de", "ru", "ba de")
    assert last_sent(page) == ["ki", "ba de", "ru"]


def test_a_status_of_500_shows_the_servers_message(page):
    body = ApiError(500, "The disk failed.").body()
    page.route(CHAT, lambda route: route.fulfill(status=500, json=body))
    ask(page, "ki")
    expect(page.locator("#notice")).to_contain_text("The disk failed.")


def test_an_answer_that_breaks_off_stays_and_is_sent(page, relay, script, step):
    script("ba de ki mo ru sa")
    step(1)
    answer = send(page, "ki")
    expect(answer.locator(".content")).to_contain_text("b")
    relay.become("dead")
    expect(page.locator("#notice")).to_contain_text("connection to the server was lost")
    expect(answer).to_contain_text("Cut off")
    start = answer.locator(".content").inner_text().strip()
    relay.become("pass")
    step(100)
    ask(page, "mo")
    assert last_sent(page) == ["ki", start, "mo"]


@pytest.fixture
def full(page):
    """A chat of three turns, in which a fourth message does not fit."""
    for digit in "1234":
        ask(page, digit * 290)
    expect(page.locator("#notice")).to_contain_text("filled the model's context")
    return page


def test_a_full_context_can_drop_old_turns(full):
    click(full, "Drop the oldest turns")
    expect(full.locator(".assistant .status")).to_contain_text(["tokens"] * 4)
    assert last_sent(full) == ["3" * 290, "ba de", "4" * 290]
    full.reload()
    expect(full.locator(".dropped")).to_have_count(4)
    ask(full, "ki")
    shown = full.locator("article:not(.dropped) .content").all_inner_texts()
    assert last_sent(full) == [text.strip() for text in shown[:-1]]
    click(full, "Include them again")
    expect(full.locator(".dropped")).to_have_count(0)


def test_a_full_context_can_move_on_to_a_new_chat(full):
    click(full, "Start a new chat")
    expect_turns(full)
    expect(box(full)).to_have_value("4" * 290)
    expect(full.locator("#chat-list li")).to_have_count(2)


def test_an_answer_that_fills_the_context_offers_the_same(page, script):
    ask(page, "1" * 900)
    script("7" * 200)
    expect(ask(page, "ki")).to_contain_text("the context is full")
    click(page, "Drop the oldest turns")
    expect(page.locator(".content").last).to_have_text("7" * 200)


def test_a_message_that_is_too_long_by_itself_drops_nothing(page):
    ask(page, "ki")
    ask(page, "7" * 2000)
    click(page, "Drop the oldest turns")
    expect(page.locator("#notice")).to_contain_text("even by itself")
    expect(box(page)).to_have_value("7" * 2000)
    expect_turns(page, "ki", "ba de")
    expect(page.locator(".dropped")).to_have_count(0)


def test_errors_are_in_view_on_a_phone(visit, relay):
    page = visit(**PHONE)
    reply_with(page, said("line\n\n" * 60 + "```\n" + "wide" * 100))
    expect(ask(page, "ki").locator("pre")).to_be_in_viewport()
    relay.become("dead")
    ask(page, "mo")
    for part in ("#notice", "#trouble", "#send"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
    assert page.locator("#scroller").evaluate("node => node.scrollWidth") <= 360
    click(page, "Live")
    expect(page.locator("#state")).to_be_in_viewport()
    page.touchscreen.tap(5, 300)
    click(page, "Chats")
    click(page, "New chat")
    expect(page.locator("#chats")).to_be_hidden()
    expect_turns(page)


def test_chats_are_listed_opened_and_deleted(page):
    ask(page, "ki")
    click(page, "New chat")
    ask(page, "mo")
    assert last_sent(page) == ["mo"]
    expect(page.locator("#chat-list a")).to_have_text(["mo", "ki"])
    page.get_by_role("link", name="ki").click()
    expect_turns(page, "ki", "ba de")
    page.go_back()
    expect_turns(page, "mo", "ba de")
    page.once("dialog", lambda dialog: dialog.accept())
    click(page, "Delete mo")
    page.reload()
    expect(page.locator("#chat-list a")).to_have_text(["ki"])
    assert '"mo"' not in page.evaluate("Object.values(localStorage).join()")


def test_an_answer_goes_on_while_another_chat_is_open(page, server, gate):
    send(page, "ki")
    server.wait_for_answers(1)
    click(page, "New chat")
    gate.set()
    expect(page.locator("#chat-list .answering")).to_have_count(0)
    expect_turns(page)
    page.get_by_role("link", name="ki").click()
    expect_turns(page, "ki", "ba de")


def test_two_tabs_lose_nothing(page, server, step):
    step(100)
    ask(page, "ki")
    other = page.context.new_page()
    other.goto(page.url)
    ask(other, "mo")
    expect_turns(page, "ki", "ba de", "mo", "ba de")
    held = []
    page.route(CHAT, lambda route: held.append(route))
    send(page, "ru")
    ask(other, "sa")
    expect(page.locator("#chat-list li")).to_have_count(2)
    held[0].continue_()
    expect_turns(page, "ki", "ba de", "mo", "ba de", "ru", "ba de")
    expect_turns(other, "ki", "ba de", "mo", "ba de", "sa", "ba de")


def test_version_1_of_what_the_browser_keeps_opens_whole(page):
    question = {"role": "user", "content": "ki", "id": 0, "parent": -1}
    answer = {"role": "assistant", "reasoning": "", "dropped": 0, "parent": 0, "end": "stop"}
    messages = [question, answer | {"content": "ru", "id": 1}, answer | {"content": "sa", "id": 2}]
    chat = {"id": "a", "updated": 1, "system": "Be brief.", "leaf": 1, "messages": messages}
    stored = {"chat.a": chat, "draft.a": {"text": "mo"}, "settings": {"temperature": "0.5"}}
    for key, value in stored.items():
        item = [f"noria.{key}", json.dumps(value | {"version": 1})]
        page.evaluate("([key, text]) => localStorage.setItem(key, text)", item)
    page.reload()
    page.get_by_role("link", name="ki").click()
    expect_turns(page, "ki", "ru")
    expect(box(page)).to_have_value("mo")
    click(page, "Next version")
    ask(page, "mo")
    assert last_sent(page) == ["Be brief.", "ki", "sa", "mo"]
    assert page.sent[-1]["temperature"] == 0.5


def test_storage_that_is_full_or_damaged_is_reported_and_left_alone(page):
    page.evaluate("localStorage['noria.chat.x'] = '{\"version\": 2}'")
    page.reload()
    expect(page.locator("#notice")).to_contain_text("1 of the stored chats")
    page.evaluate("""() => {
        for (let size = 2 ** 22; size >= 1; size /= 2) {
            try { localStorage[size] = "x".repeat(size); } catch {}
        }
    }""")
    ask(page, "ki")
    expect(page.locator("#notice")).to_contain_text("storage is full")
    expect_turns(page, "ki", "ba de")
    assert page.evaluate("localStorage['noria.chat.x']") == '{"version": 2}'


def test_export_and_import_use_the_format_of_the_terminals_chat(page, script, tmp_path):
    configure(page, system="Be brief.")
    script("<think>mo</think>ba de")
    ask(page, "kí 水")
    with page.expect_download() as download:
        click(page, "Export")
    messages = saved_chat.load(download.value.path())
    assert [(each["role"], each["content"]) for each in messages] == [
        ("system", "Be brief."),
        ("user", "kí 水"),
        ("assistant", "<think>mo</think>ba de"),
    ]
    messages[1]["content"] = "ru"
    saved_chat.save(tmp_path / "talk.json", messages)
    page.locator("#import-file").set_input_files(tmp_path / "talk.json")
    expect_turns(page, "ru", "ba de")
    expect(page.locator(".system")).to_contain_text("Be brief.")
    expect(page.locator(".reasoning")).to_contain_text("mo")
    (tmp_path / "other.json").write_text("[1")
    page.locator("#import-file").set_input_files(tmp_path / "other.json")
    expect(page.locator("#notice")).to_contain_text("other.json is not a conversation")


def test_editing_and_regenerating_keep_the_earlier_versions(page, script):
    ask(page, "ki")
    ask(page, "mo")
    script("ru")
    click(page.locator(".assistant").last, "Regenerate")
    expect_turns(page, "ki", "ba de", "mo", "ru")
    assert last_sent(page) == ["ki", "ba de", "mo"]
    click(page.locator(".user").first, "Edit")
    page.get_by_label("Edited text").fill("sa")
    click(page, "Resend")
    expect_turns(page, "sa", "ru")
    assert last_sent(page) == ["sa"]
    settle(page)
    page.reload()
    click(page, "Previous version")
    expect_turns(page, "ki", "ba de", "mo", "ru")
    click(page.locator(".assistant").last, "Previous version")
    expect_turns(page, "ki", "ba de", "mo", "ba de")


def test_an_edit_that_fails_keeps_its_text_and_the_old_turns(page, relay):
    ask(page, "ki")
    relay.become("dead")
    click(page, "Edit")
    page.get_by_label("Edited text").fill("sa")
    click(page, "Resend")
    expect(page.locator("#notice")).to_contain_text("cannot reach")
    expect(page.get_by_label("Edited text")).to_have_value("sa")
    expect_turns(page, "ba de")
    relay.become("pass")
    click(page, "Retry")
    expect_turns(page, "sa", "ba de")


def test_settings_are_checked_kept_and_sent(page, script):
    script("ba de ki mo ru sa")
    configure(page, top_p="7")
    expect(page.locator("#settings")).to_be_visible()
    page.get_by_label("Thinking").select_option("Off")
    page.get_by_label("Top-p").fill("0.5")
    click(page, "Save")
    configure(page, system="Be brief.", temperature="0", max_tokens="2")
    page.reload()
    click(page, "New chat")
    expect(ask(page, "ki")).to_contain_text("Cut off at the token limit. 2 tokens")
    wanted = {"temperature": 0, "top_p": 0.5, "chat_template_kwargs": {"enable_thinking": False}}
    assert page.sent[-1].items() >= wanted.items()
    assert "top_k" not in page.sent[-1]
    assert page.sent[-1]["messages"][0] == {"role": "system", "content": "Be brief."}


def test_reasoning_is_folded(page, script):
    script("<think>mo ru</think>ba de")
    answer = ask(page, "ki")
    expect_turns(page, "ki", "ba de")
    expect(answer.get_by_text("mo ru")).to_be_hidden()
    answer.get_by_text("Reasoning").click()
    expect(answer.get_by_text("mo ru")).to_be_visible()


def test_sources_are_shown_as_text(page):
    sources = [
        {"place": MARKUP, "quotation": MARKUP, "cited": True},
        {"place": "b.pdf, page 4", "quotation": None, "cited": False},
    ]
    reply_with(page, said("Yes [1]."), {"choices": [], "sources": sources, "warnings": [MARKUP]})
    ask(page, "ki")
    page.reload()
    expect(page.locator(".sources li")).to_have_text([MARKUP * 2, "b.pdf, page 4 (not cited)"])
    expect(page.locator(".sources .warning")).to_have_text(f"Warning: {MARKUP}")


def test_the_drafts_figures_are_shown(page, script):
    script("ba de " * 8)
    figures = r"tokens at [\d.]+ tokens/s.* [1-9]\d* of \d+ drafted tokens accepted"
    expect(ask(page, "ba de " * 12).locator(".status")).to_contain_text(re.compile(figures))


def test_prefill_shows_its_progress(page, server, monkeypatch):
    seen, forward = threading.Event(), server.engine.model.forward

    def pausing(segments, advance, hooks):
        def pause(blocks):
            advance(blocks)
            assert seen.wait(60)

        forward(segments, advance and pause, hooks)

    monkeypatch.setattr(server.engine.model, "forward", pausing)
    answer = send(page, "8" * 200)
    expect(answer).to_contain_text(re.compile(r"Reading the prompt: [1-9]\d of 2\d\d tokens"))
    assert 0 < answer.locator("progress").evaluate("bar => bar.position") < 0.5
    seen.set()
    expect_turns(page, "8" * 200, "ba de")
    expect(answer.locator("progress")).to_have_count(0)


def test_the_picker_chooses_the_model_and_is_remembered(visit, serving, model):
    with serving({"first": model, "second": model}, key="sesame") as several:
        page = visit(port=several.port)
        expect(page.get_by_label("Model").locator("option")).to_have_text(["first", "second"])
        expect(page.get_by_text("No model is loaded.")).to_be_visible()
        page.get_by_label("Model").select_option("second")
        page.reload()
        expect(page.get_by_label("Model")).to_have_value("second")
        expect(ask(page, "ki").locator(".status")).to_contain_text("second")
        assert several.models.loaded.name == "second"
        expect(page.get_by_text("No model is loaded.")).to_be_hidden()
        expect(visit(port=several.port).get_by_label("Model")).to_have_value("second")


def test_the_live_picture_moves(page):
    ask(page, "ki")
    for figure in ("#disk b", "#from-disk"):
        expect(page.locator(figure)).to_have_text(re.compile(r"[\d.]+ [kM]B"))
    for trace in ("#link polyline", "#yield polyline"):
        expect(page.locator(trace)).to_have_attribute("points", re.compile(r",0\.05"))
