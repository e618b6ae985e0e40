"""People sign in to `papayya ui` and `papayya serve` through a hook or a proxy's header. In Chromium."""

import pytest
from pages import card, press
from people import decided
from playwright.sync_api import expect
from support_agent import Api

import papayya

HOOK = """
from fastapi import HTTPException
from papayya.serve import Person

def authenticate(request):
    if name := request.cookies.get("name"):
        return Person(name, {"ann": "approver", "vic": "viewer"}[name])
    raise HTTPException(302, headers={"Location": "/login"})
"""
LOST = "Nothing was done, because your sign-in had expired. Sign in, and then do it again."


@pytest.fixture
def waiting(here):
    """The id of an item whose call waits for a named approver."""
    pay = papayya.step(lambda dollars: dollars, label="pay", needs_approval=True)
    with pytest.raises(papayya.WorkloadPaused):
        papayya.agent("payer", require_named_approver=True)(lambda: pay(7))()
    return papayya.Papayya().items.list(agent="payer")[0]["id"]


def test_a_press_is_lost_with_the_sign_in_but_the_typing_is_kept(here, waiting, page):
    def sign_in(name):
        page.context.add_cookies([{"name": "name", "value": name, "url": url}])

    (here.folder / "auth.py").write_text(HOOK)
    url = here.listening("ui", "--auth", "auth.py:authenticate", "--sign-out-url", "/bye").url
    sign_in("vic")
    page.goto(f"{url}/item?id={waiting}")
    expect(page.locator(".visitor")).to_have_text("vic viewer Sign out")
    expect(page.get_by_role("link", name="Sign out")).to_have_attribute("href", "/bye")
    expect(page.get_by_role("button")).to_have_count(0)

    sign_in("ann")
    page.reload()
    page.get_by_label("What to tell the model").fill("Too much.")
    page.context.clear_cookies()
    expect(page.get_by_text("You are no longer signed in")).to_be_visible()
    assert press(page, "Reject") == LOST and decided(waiting) == []

    sign_in("ann")
    assert press(page, "Reject").startswith("Rejected pay")
    expect(page.get_by_text("You are no longer signed in")).to_be_hidden()
    page.reload()
    expect(page.locator(".decisions")).to_contain_text("ann Too much. It was applied.")


@pytest.mark.soak_only
def test_the_key_works_beside_a_proxy_and_takes_a_typed_name(here, waiting, page):
    here.write("class Desk(Agent): name = 'desk'")
    options = ("--user-header", "X-User", "--groups-header", "X-Groups", "--grant", "viewer=group:staff")
    for command in (["serve", "app.py"], ["ui"]):
        url = here.listening(*command, *options, PAPAYYA_API_KEY="the-key").url
        bob = {"X-User": "bob", "X-Forwarded-For": "192.0.2.1"}
        tries = ({}, bob, bob | {"X-Groups": "staff"}, {"Authorization": "Bearer the-key"})
        answers = [Api(url, None).http.get("/agents", headers=each).status_code for each in tries]
        assert answers == [401, 403, 200, 200]

    page.goto(f"{url}/item?id={waiting}")
    page.get_by_label("The key").fill("the-key")
    page.get_by_role("button", name="Sign in").click()
    card(page, "pay").get_by_label("Your name").fill("Kim")
    cookies = page.context.cookies()
    page.context.clear_cookies()
    assert press(page, "Reject") == LOST
    page.context.add_cookies(cookies)
    press(page, "Reject")
    assert decided(waiting) == [("reject", "Kim")]
