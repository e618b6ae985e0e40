"""Opens the dashboard, and presses its buttons."""

from playwright.sync_api import expect


def dashboard(project):
    return project.listening("ui", PAPAYYA_TEMPORAL_UI="https://temporal.example").url


def card(page, text):
    """The card with this text, among those that have not been dealt with."""
    return page.locator(".card:not(.closed)", has_text=text)


def press(page, name, within=None):
    """The notice that follows."""
    with page.expect_response(lambda response: "/do/" in response.url):
        (card(page, within) if within else page).get_by_role("button", name=name, exact=True).click()
    return notice(page)


def notice(page):
    expect(page.get_by_role("status")).to_be_visible()
    return page.get_by_role("status").inner_text()
