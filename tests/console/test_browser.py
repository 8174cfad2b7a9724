"""An operator's day, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.console import console
from tests.support.pipeline import eventually

MARKUP = "</textarea><img src=x onerror=alert(1)>"
TABLE = "create table docs (id int primary key, day date, account int, amount numeric(12, 2), memo text)"
SECTION = '[tables.docs]\nreconcile = { by = ["day", "account"], sum = ["amount"] }'


@pytest.fixture
def page():
    """No page may log an error, as a broken CSP does, or ask another host for anything."""
    with sync_playwright() as playwright:
        assert shutil.which("chromium"), "Chromium is missing. `make test` installs it."
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        expect.set_options(timeout=60_000)
        complaints = []
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("request", lambda asked: asked.url.startswith("http://127.0.0.1:") or complaints.append(asked.url))
        yield page
    assert complaints == []


def press(page, name):
    """Reach a link or a button with Tab alone, and press Enter, on a page that fits its window."""
    wanted = page.get_by_role("link", name=name).or_(page.get_by_role("button", name=name)).first
    expect(wanted).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    for _ in range(60):
        page.keyboard.press("Tab")
        if wanted.evaluate("element => element === document.activeElement"):
            with page.expect_navigation():
                return page.keyboard.press("Enter")
    pytest.fail(f"Tab does not reach {name}")


def test_a_poison_message_is_mended_and_a_damaged_row_repaired_by_keyboard_in_a_narrow_window(p, page):
    p.source(f"{TABLE}; insert into docs select n, current_date - n % 3, 40 + n % 2, n from generate_series(1, 12) n")
    p.target(f"{TABLE}; alter table docs add check (amount >= 0)")
    p.configure(SECTION, top='owner = "billing"').setup()
    p.start()
    p.first_verdicts()
    p.source("insert into docs values (13, current_date, 40, -5, %s)", MARKUP)
    eventually(p.held, [("dead", "13")])

    with console(p) as served:
        page.set_viewport_size({"width": 380, "height": 800})
        page.goto(served.origin)
        page.keyboard.type(served.token)
        page.get_by_label("Your name").fill("ops")
        press(page, "Sign in")
        expect(page.locator("h1")).to_have_text("The copy is incomplete: 1 dead letter to deal with.")

        press(page, "Open the letters")
        press(page, "violates check constraint")
        press(page, "#1")
        expect(page.locator("pre.card")).to_contain_text(MARKUP)
        press(page, "Edit…")
        payload = page.get_by_label("Payload")
        payload.fill(payload.input_value().replace('"-5.00"', '"5.00"'))
        press(page, "Preview")
        expect(page.locator("ins")).to_have_text('+    "amount": "5.00",')
        assert p.held() == [("dead", "13")]
        press(page, "Save and replay")
        expect(page.get_by_role("status")).to_have_text("Edited 1 message. Replayed 1 message.")
        assert p.target("select amount, memo from docs where id = 13") == [(5, MARKUP)]
        press(page, "Audit trail")
        expect(page.locator("tbody tr")).to_contain_text(["replay", "ops (console)"])

        eventually(lambda: "docs is diverged" in p.problems())  # or that comparison would mend the damage below
        p.source("update docs set amount = 5 where id = 13")
        p.sync()
        p.target("update docs set amount = 104 where id = 4; delete from docs where id = 5")
        press(page, "Reconciliation")
        press(page, "Reconcile now")
        expect(page.get_by_role("status")).to_contain_text("1 table diverged")
        press(page, "docs")
        expect(page.locator(".heat a")).to_have_text(["+100.00", "−5.00"])
        press(page, "amount +100.00")
        expect(page.get_by_role("region", name="Rows").get_by_role("link")).to_have_text(["4"])
        page.get_by_role("link", name="4", exact=True).click()
        expect(page.locator(".differs td")).to_have_text(["4.00", "104.00", "4.00"])
        press(page, "Repair the table…")
        press(page, "Repair")
        expect(page.get_by_role("status")).to_contain_text("1 table repaired")
        p.assert_agrees("docs")

        page.keyboard.type("/13\n")
        expect(page.get_by_role("region", name="Rows")).to_contain_text("docs")
        press(page, "Overview")
        expect(page.locator("h1")).to_have_text("The copy is right.")
        p.source("update docs set amount = -1 where id = 1")
        expect(page.locator("h1")).to_contain_text("1 dead letter")  # with no reload
