"""One request, as a page or a button sees it."""

from dataclasses import dataclass
from urllib.parse import parse_qsl

from papayya._settings import Settings
from papayya._util.options import whole_number
from papayya.client._dashboard import (
    inbox_views,
    item_views,
    result_views,
    run_views,
    search_views,
    store_views,
)
from papayya.client._queries.edit_check import EditCheck
from papayya.client.client import AsyncResources
from papayya.errors import BadArgument
from papayya.serve._http.callers import Caller


class DashboardClient(AsyncResources):
    """The client's public resources, and the reads that only the dashboard needs. All requests share one."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.run_views = run_views.RunViews(settings)
        self.result_views = result_views.ResultViews(settings)
        self.item_views = item_views.ItemViews(settings)
        self.inbox_views = inbox_views.InboxViews(settings)
        self.search_views = search_views.SearchViews(settings)
        self.store_views = store_views.StoreViews(settings)
        self.edit_check = EditCheck(settings)

    def clear_caches(self) -> None:
        self.run_views.clear_cache()
        self.result_views.clear_cache()
        self.inbox_views.clear_cache()


@dataclass(frozen=True)
class PageRequest:
    client: DashboardClient
    fields: dict[str, str]
    """The fields of the query string and of the posted form. The form's take precedence."""
    caller: Caller

    @property
    def by(self) -> str:
        """Whom to record for a decision. The key alone names nobody."""
        return self.caller.id or "dashboard"

    def __getitem__(self, name: str) -> str:
        """A required field."""
        if name not in self.fields:
            raise BadArgument(f"This address lacks its {name}.")
        return self.fields[name]

    def get(self, name: str) -> str | None:
        """An optional field. An empty one counts as missing."""
        return self.fields.get(name) or None

    def number(self, name: str) -> int | None:
        """An optional field that holds a whole number."""
        if (text := self.get(name)) is None:
            return None
        if (number := whole_number(text)) is None or number >= 10**9:
            raise BadArgument(f"{name} must be a whole number, not {text!r}.")
        return number


def parse_fields(encoded: bytes) -> dict[str, str]:
    """The fields of a query string or a posted form."""
    try:
        return dict(parse_qsl(encoded.decode("latin-1"), keep_blank_values=True, errors="surrogatepass"))
    except ValueError:
        raise BadArgument("This request is not encoded as UTF-8.") from None
