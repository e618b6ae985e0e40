"""`Person`, which an authentication hook returns, and the roles that a person can have."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from starlette.requests import Request

from papayya.durable.item_creation import check_id
from papayya.errors import UserError

Role = Literal["user", "viewer", "approver", "operator"]
ROLES: tuple[Role, ...] = get_args(Role)

_INCLUDES: dict[str, tuple[Role, ...]] = {
    "user": ("user",),
    "viewer": ("viewer",),
    "approver": ("approver", "viewer"),
    "operator": ROLES,
}


@dataclass(frozen=True, init=False)
class Person:
    """Someone whom an authentication hook has recognised.

    Args:
        id: What their decisions are recorded under, and the `user_id` of the runs that they start. Use a
            name that never passes to someone else, of at most 256 bytes.
        roles: One role or several. A `"user"` runs agents over HTTP, and sees only their own runs. A
            `"viewer"` reads everything. An `"approver"` also decides calls and answers questions. An
            `"operator"` may do everything. A person with no role is refused.

    Raises:
        UserError: The id is blank or too long, or a role is unknown.

    Example:
        Person("ann@example.com", ["user", "approver"])
    """

    id: str
    roles: frozenset[Role]
    """Their roles, with those that these include: an approver is also a viewer."""

    def __init__(self, id: str, roles: Role | Iterable[Role]) -> None:
        check_id("A person's id", id, UserError)
        given = roles if isinstance(roles, Iterable) and not isinstance(roles, str) else [roles]
        included = frozenset(each for role in given for each in _INCLUDES[checked_role(role)])
        vars(self).update(id=id, roles=included)


Authenticate = Callable[[Request], Person | Awaitable[Person | None] | None]
"""An authentication hook. It returns `None` for a request from nobody that it knows."""


def checked_role(role: object) -> Role:
    if role not in ROLES:
        raise UserError(f"There is no role {role!r}. Use any of: {', '.join(ROLES)}.")
    return role
