"""Who gets in to the HTTP server and to the dashboard, and with which role. Nothing here needs Temporal."""

import re

import pytest
from fastapi import APIRouter, Request
from people import ROLES, as_, authenticate, shop
from starlette.exceptions import HTTPException
from starlette.testclient import TestClient
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from papayya import UserError
from papayya.dashboard import create_dashboard, routes
from papayya.serve import Person, TrustedProxy, create_app
from papayya.serve._http.auth import guarded_route
from papayya.serve._http.callers import Gate

RUN = "/agents/{agent_name}/runs/{run_id}"
# Who gets past the door of each route. A route that is missing here fails the first test.
SERVER = {
    "GET /agents": "uma ulf vic ann oli",
    "POST /agents/{agent_name}/runs": "uma ulf ann oli",
    "POST /agents/{agent_name}/runs/stream": "uma ulf ann oli",
    f"GET {RUN}": "uma ulf vic ann oli",
    f"GET {RUN}/events": "uma ulf vic ann oli",
    f"POST {RUN}/events": "uma ulf ann oli",
    f"POST {RUN}/cancel": "uma ulf oli",
}
NEEDS_NO_SIGN_IN = {"GET /health", "POST /triggers/{name}", "GET /openapi.json"}
BUTTONS = {
    **dict.fromkeys(["/do/approve", "/do/reject", "/do/answer"], "ann oli"),
    **dict.fromkeys(
        ["/do/resume-run", "/do/cancel-run", "/do/resume-agent", "/do/item", "/do/cluster"], "oli"
    ),
}
OWN_PAGE = {"Sec-Fetch-Site": "same-origin"}
KEY = {"Authorization": "Bearer the-key"}


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """One ledger for all these tests, which write nothing to it."""
    monkeypatch.setenv("PAPAYYA_HOME", str(tmp_path_factory.getbasetemp() / "access"))


def let_in(http, method, path):
    assert http.request(method, path, headers=OWN_PAGE).status_code == 401, path
    answers = {name: http.request(method, path, headers=as_(name, **OWN_PAGE)) for name in ROLES}
    return " ".join(name for name, answer in answers.items() if answer.status_code != 403)


def routes_of(router):
    """Every route, including any that the OpenAPI document leaves out."""
    for route in router.routes:
        if included := getattr(route, "original_router", None):
            yield from routes_of(included)
        else:
            yield from (f"{method} {route.path_format}" for method in route.methods - {"HEAD"})


def test_every_route_of_the_server_has_its_roles():
    app = create_app([shop([])], api_key=None, authenticate=authenticate)
    assert set(routes_of(app)) == SERVER.keys() | NEEDS_NO_SIGN_IN
    with TestClient(app) as http:
        for route, names in SERVER.items():
            assert let_in(http, *route.format(agent_name="shop", run_id="none").split()) == names, route
    with pytest.raises(KeyError, match="x-roles"):
        APIRouter(route_class=guarded_route(Gate("key", None), 1)).get("/new")(lambda: None)


def test_every_address_of_the_dashboard_has_its_role():
    app = create_dashboard(authenticate=authenticate)
    assert [route.path for route in app.routes] == ["/{path:path}"]
    assert routes.BUTTONS.keys() == BUTTONS.keys()
    with TestClient(app) as http:
        for path, names in BUTTONS.items():
            assert let_in(http, "POST", path) == names, path
            assert http.get(path, headers=as_("oli")).status_code == 404
        for path in [*routes.PAGES, *routes.DOWNLOADS, "/sign-in"]:
            assert [http.get(path, headers=as_(name)).status_code for name in ("who", "uma")] == [401, 403]
            assert http.post(path, headers=as_("vic", **OWN_PAGE)).status_code == 404
        assert let_in(http, "GET", "/") == "vic ann oli"
        refused = http.post("/do/resume-run", headers=as_("ann", Accept="application/json", **OWN_PAGE))
        assert refused.json()["text"] == "ann may not do that. It takes the role operator."


def test_a_person_keeps_their_role_when_a_proxy_also_adds_the_key():
    server = TestClient(create_app([], api_key="the-key", authenticate=authenticate))
    dashboard = TestClient(create_dashboard("the-key", authenticate=authenticate))
    for http, path, done in ((server, "/agents/a/runs/b/cancel", 404), (dashboard, "/do/item", 303)):
        tries = (KEY, as_("vic", **KEY), {"Authorization": "Bearer other"})
        answers = [http.post(path, headers=each | OWN_PAGE, follow_redirects=False) for each in tries]
        assert [each.status_code for each in answers] == [done, 403, 401]


def raising(error):
    def hook(request):
        raise error

    return hook


async def async_hook(request):
    return Person("vic", "viewer")


@pytest.mark.parametrize(
    ("hook", "status", "with_key"),
    [
        (async_hook, 200, 200),
        (lambda request: async_hook(request), 200, 200),
        (lambda request: True, 500, 500),
        (lambda request: "oli", 500, 500),
        (raising(ValueError("a secret")), 500, 500),
        (raising(HTTPException(401)), 401, 200),
        (raising(HTTPException(403)), 403, 403),
        (raising(HTTPException(302, headers={"Location": "/login"})), 302, 302),
    ],
)
def test_only_a_person_from_the_hook_gets_in(hook, status, with_key):
    server = create_app([], api_key="the-key", authenticate=hook)
    for app in (server, create_dashboard("the-key", authenticate=hook)):
        http = TestClient(app, follow_redirects=False)
        answer = http.get("/agents")
        assert (answer.status_code, http.get("/agents", headers=KEY).status_code) == (status, with_key)
        assert "a secret" not in answer.text and ("location" in answer.headers) == (status == 302)


def test_another_site_cannot_post_with_a_persons_cookies():
    http = TestClient(create_app([], api_key=None, authenticate=authenticate))
    for headers, status in (
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "http://other.example", "Content-Type": "text/plain; application/json"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Content-Type": "application/json"}, 404),
        ({"Origin": "http://testserver"}, 404),
    ):
        assert http.post("/agents/a/runs/b/cancel", headers=as_("oli", **headers)).status_code == status


def test_a_proxys_headers_give_a_person_only_from_its_address():
    def shown(*headers, peer="10.0.0.7"):
        page = TestClient(app, client=(peer, 1)).get("/nowhere", headers=list(headers))
        found = re.search(r'class="visitor"><span title="(.*?)">.*?"soft">(\w*)', page.text, re.S)
        return " ".join(found.groups()) if found else page.status_code

    roles = {"viewer": "*", "approver": ["group:finance"], "operator": ["zoë", "group:ops"]}
    proxy = TrustedProxy("X-User", groups_header="X-Groups", roles=roles, addresses="10.0.0.0/24")
    app, bob = create_dashboard(authenticate=proxy), ("X-User", "bob")
    assert shown(bob) == shown(bob, peer="::ffff:10.0.0.7") == "bob viewer"
    assert shown(bob, ("X-Groups", "staff, finance")) == "bob approver"
    assert shown((b"X-User", "zoë".encode())) == "zoë operator"
    assert shown(bob, ("X-Groups", "zoë,ops2".encode())) == "bob viewer"
    assert shown(("X-User", "group:ops")) == "group:ops viewer"
    assert [shown(), shown(("X-User", " "))] == [401, 401]
    for peer in ("10.0.1.7", "x"):
        assert shown(bob, ("X-Forwarded-For", "10.0.0.7"), peer=peer) == 403
    twice = shown(bob, ("X-Groups", "ops"), ("X-Groups", "staff"))
    assert [twice, shown(bob, bob), shown(("X-User", "x" * 300))] == [400] * 3
    with pytest.raises(HTTPException, match="UTF-8"):  # The test client would encode it again.
        proxy(Request({"type": "http", "headers": [(b"x-user", b"\xff")]}))


@pytest.mark.parametrize("claimed", ["10.0.0.7", "10.0.0.7:1", "[::ffff:10.0.0.7]:1"])
def test_an_address_that_uvicorn_took_from_a_header_is_not_believed(claimed):
    proxy = TrustedProxy("X-User", roles={"viewer": "*"}, addresses="10.0.0.7")
    http = TestClient(ProxyHeadersMiddleware(create_app([], api_key=None, authenticate=proxy), "*"))
    assert http.get("/agents", headers={"X-User": "bob", "X-Forwarded-For": claimed}).status_code == 403


@pytest.mark.parametrize(
    "make",
    [
        lambda: Person(" ", "viewer"),
        lambda: Person(7, "viewer"),
        lambda: Person("ann", "admin"),
        lambda: Person("ann", None),
        lambda: TrustedProxy("X User", roles={"viewer": "*"}),
        lambda: TrustedProxy("X-User", roles={}),
        lambda: TrustedProxy("X-User", roles={"ann": "viewer"}),
        lambda: TrustedProxy("X-User", roles={"viewer": "group:staff"}),
        lambda: TrustedProxy("X-User", roles={"viewer": "group:"}, groups_header="X-Groups"),
        lambda: TrustedProxy("X-User", roles={"viewer": "*"}, addresses="proxy.example"),
        lambda: create_app([], api_key=None, authenticate=TrustedProxy),
        lambda: create_dashboard(" "),
        lambda: create_dashboard(sign_out_url="/out"),
        lambda: create_dashboard(authenticate=authenticate, sign_out_url="javascript:alert(1)"),
    ],
)
def test_a_mistake_in_the_set_up_is_refused_at_once(make):
    with pytest.raises(UserError):
        make()


def test_a_press_after_the_sign_in_has_expired_is_reported_as_lost():
    http = TestClient(create_dashboard("the-key"), headers=OWN_PAGE)
    assert "Nothing was done" not in http.get("/inbox").text
    page = http.post("/do/approve?back=/inbox&id=a&call=b")
    assert page.status_code == 401 and "Nothing was done, because your sign-in had expired" in page.text
    action = re.search(r'action="(/sign-in[^"]*)"', page.text)[1].replace("&amp;", "&")
    assert "Nothing was done" in http.post(action, data={"key": "wrong"}).text
    page = http.post(action, data={"key": "the-key"})
    assert page.url.path == "/inbox" and "You are signed in now, so do it again." in page.text

    assert http.post("/sign-out", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert "You have signed out." in http.post("/sign-out").text and http.get("/inbox").status_code == 401
