"""Chooses the items and the sessions that are a subject's, and notes those that it shares with others."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import sqlalchemy as sa

from papayya._ledger.people_tables import session_owners
from papayya._ledger.store_tables import messages
from papayya.client._erasure.subject import Subject
from papayya.client._erasure.survey import ItemFacts, grouped, survey

_SESSION_OWNERS = sa.union(
    sa.select(messages.c.session, messages.c.user_id, messages.c.partition_key),
    sa.select(session_owners.c.session, session_owners.c.user_id, sa.null()),
)
"""Each session's id, with a user that it is known to have and that user's tenant. Either may be null."""


@dataclass
class Selection:
    facts: dict[str, ItemFacts]
    """What `survey` found, including other people's items."""
    items: set[str] = field(default_factory=set)
    sessions: set[str] = field(default_factory=set)
    """The sessions that are deleted whole."""
    visited_sessions: set[str] = field(default_factory=set)
    """Those, and the sessions from which only the subject's turns are deleted."""
    users: set[str] = field(default_factory=set)
    """The users who lose all their memories."""

    @property
    def shared_items(self) -> set[str]:
        """The items that are kept, although they name the subject or made one of its items."""
        makers = {self.facts[id].parent or self.facts[id].creator for id in self.items}
        sharing = {
            id
            for id, each in self.facts.items()
            if each.is_mentioned or id in makers or each.sessions & self.sessions
        }
        for id in list(sharing):
            while (parent := self.facts[id].parent) in self.facts:
                sharing.add(id := parent)
        return sharing - self.items


def select(db: sa.Connection, subject: Subject) -> Selection:
    return _Selector(db, subject).select()


class _Selector:
    def __init__(self, db: sa.Connection, subject: Subject) -> None:
        self._subject, self._facts = subject, survey(db, subject)
        self._chosen = Selection(self._facts)
        every = self._facts.values()
        self._on_session = grouped((session, each.id) for each in every for session in each.sessions)
        self._made_by = grouped((maker, each.id) for each in every if (maker := each.parent or each.creator))
        copies = [(each.id, id) for each in every for id in each.sources if id in self._facts]
        self._copies = grouped([*copies, *(pair[::-1] for pair in copies)])
        self._owners: dict[str, list[tuple[set[str], str | None]]] = {}
        for session, user, tenant in db.execute(_SESSION_OWNERS):
            self._owners.setdefault(session, []).append((set() if user is None else {user}, tenant))

    def select(self) -> Selection:
        subject = self._subject
        due = [id for id, each in self._facts.items() if each.is_owned]
        for session, owners in self._owners.items():
            if any(subject.owns(users, tenant, {session}, set()) for users, tenant in owners):
                due += self._visit(session)
        if subject.given.keys() == {"session_id"}:
            due += self._visit(subject.given["session_id"])
        while due:
            if (id := due.pop()) not in self._chosen.items:
                self._chosen.items.add(id)
                due += self._derived_from(self._facts[id])
        self._chosen.users = self._whole_users()
        return self._chosen

    def _derived_from(self, item: ItemFacts) -> Iterable[str]:
        """The items that have this one's text: its copies, what it made, and its session's other turns."""
        yield from self._copies.get(item.id, ())
        for made in (self._facts[id] for id in self._made_by.get(item.id, ())):
            if made.parent or (made.users <= item.users and made.tenant in (None, item.tenant)):
                yield made.id
        for session in item.sessions:
            yield from self._visit(session)

    def _visit(self, session: str) -> list[str]:
        """Choose a session that the subject has used, unless others have too. Returns its items if so."""
        subject, chosen = self._subject, self._chosen
        if session in chosen.visited_sessions:
            return []
        chosen.visited_sessions.add(session)
        turns = [self._facts[id] for id in self._on_session.get(session, ())]
        # An item that has several users or sessions does not say which of them go together.
        single = [each for each in turns if len(each.users) <= 1 and len(each.sessions) == 1]
        owners = [*self._owners.get(session, ()), *((each.users, each.tenant) for each in single)]
        is_asked_for = subject.item_id is None and subject.session_id in (None, session)
        if not is_asked_for or any(subject.excludes(*owner) for owner in owners):
            return []
        chosen.sessions.add(session)
        is_own = (each for each in turns if each.sessions <= chosen.sessions)
        return [each.id for each in is_own if not subject.excludes(each.users, each.tenant)]

    def _whole_users(self) -> set[str]:
        """The user who is being erased, or each of a tenant's users who has no work elsewhere."""
        subject, chosen = self._subject, self._chosen
        if subject.item_id is not None or subject.session_id is not None:
            return set()
        if subject.partition_key is None:
            return {subject.given["user_id"]}
        inside, outside = set[str](), set[str]()
        for id, each in self._facts.items():
            (inside if id in chosen.items else outside).update(each.users)
        for session, owners in self._owners.items():
            for users, tenant in owners:
                is_erased = session in chosen.sessions or subject.owns(users, tenant, {session}, set())
                (inside if is_erased else outside).update(users)
        return {user for user in inside - outside if subject.user_id in (None, user)}
