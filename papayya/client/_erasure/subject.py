"""Whom an erasure is for, and how stored values name a user."""

import dataclasses
from collections.abc import Set
from typing import Any

from papayya._serialization import digests
from papayya.errors import BadArgument

USER_KEY = "user_id"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Subject:
    """The ids that were given to `erase`. Whatever is erased has to match all of them."""

    user_id: str | None = None
    partition_key: str | None = None
    item_id: str | None = None
    session_id: str | None = None

    def __post_init__(self) -> None:
        if not self.given:
            raise BadArgument("Nothing was named to erase.").with_remedy(
                "Give user_id, partition_key, item_id or session_id."
            )
        for name, value in self.given.items():
            if not isinstance(value, str) or not value.strip():
                raise BadArgument(f"{name} must be a string that is not blank, not {value!r}.")

    @property
    def given(self) -> dict[str, str]:
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def digest(self) -> str:
        return digests.digest(self.given)

    def owns(self, users: Set[str], tenant: str | None, sessions: Set[str], keys: Set[str | None]) -> bool:
        """Whether something with these ids is the subject's alone. `keys` are an item's id and `item_id`."""
        return (
            (self.user_id is None or users == {self.user_id})
            and self.partition_key in (None, tenant)
            and (self.session_id is None or sessions == {self.session_id})
            and (self.item_id is None or self.item_id in keys)
        )

    def appears_in(
        self, users: Set[str], tenant: str | None, sessions: Set[str], keys: Set[str | None]
    ) -> bool:
        """Like `owns`, but other users and sessions may be named too."""
        return self.owns(users & {self.user_id}, tenant, sessions & {self.session_id}, keys)

    def excludes(self, users: Set[str], tenant: str | None) -> bool:
        """Whether something with these ids names another user, or another tenant, than the subject's."""
        has_other_user = self.user_id is not None and bool(users - {self.user_id})
        return has_other_user or (self.partition_key is not None and tenant not in (None, self.partition_key))


def user_of(data: Any) -> set[str]:
    """The user that plain data names under its own key `user_id`, if it names one."""
    value = data.get(USER_KEY) if isinstance(data, dict) else None
    if isinstance(value, float) and value.is_integer():  # A table with gaps has its whole numbers as floats.
        value = int(value)
    return {str(value)} if isinstance(value, str | int | float) and value != "" else set()


def users_in(data: Any) -> set[str]:
    """Every user that plain data names under a key `user_id`, at any depth."""
    parts = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    return user_of(data).union(*map(users_in, parts))


def owners_of(*data: Any) -> set[str]:
    """The user of the first of these values that has a `user_id` of its own, or else all that they name."""
    return next(filter(None, map(user_of, data)), None) or users_in(list(data))
