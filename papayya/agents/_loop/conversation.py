"""What the turn loop holds while it runs: the whole run's state, and each conversation's."""

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from papayya.agents import _user_code
from papayya.agents._loop.approval_wait import Decisions
from papayya.agents._loop.journal import Journal, Place, key_for
from papayya.agents._run_context.run_context import RunContext
from papayya.agents.hooks import Hooks, LoggingHooks, listeners
from papayya.agents.run_stream import Channel, RunItemStreamEvent
from papayya.agents.subagents import Transfer, slug_of
from papayya.agents.tools.function_tool import FunctionTool
from papayya.context.sessions import Session
from papayya.errors import MaxTokensExceeded, UserError
from papayya.models._wire import request_cleanup
from papayya.models.interface import ConversationItem, Model
from papayya.tracing.spans import Trace

if TYPE_CHECKING:
    from papayya.agents.agent import Agent

Toolbox = dict[str, FunctionTool | Transfer]


@dataclass(frozen=True)
class Shared:
    """What a run and all its delegates have in common."""

    journal: Journal
    context: RunContext[Any]
    hooks: Hooks[Any]
    decisions: Decisions
    model: Model | None
    """In a test, what stands in for every agent's model."""
    is_unattended: bool


class Abandoned(BaseException):
    """Unwinds a branch of a conversation that has failed in another branch."""


class Conversation:
    """The run's own conversation, or that of one call of a delegate."""

    def __init__(
        self,
        shared: Shared,
        agent: "Agent",
        items: list[ConversationItem],
        key: str,
        *,
        caller: "Conversation | None" = None,
        within: Place = (),
        channel: Channel | None = None,
        session: Session | None = None,
    ) -> None:
        """`items` ends with the message to answer."""
        self.shared, self.journal, self.channel = shared, shared.journal, channel
        self.starter, self.items, self.key = agent, items, key
        self.start = len(items) - 1
        """The position of that message."""
        self.session, self.revision = session, 0
        self.retrieved: list[ConversationItem] = []
        """What memory and knowledge add to the model's input."""
        self.cut: tuple[list[ConversationItem], int] | None = None
        """What the compactor kept, and of how many items."""
        self.compacted: list[ConversationItem] | None = None
        """At the end, what replaces the whole history."""
        self.limit = asyncio.timeout(None)
        self.trace: Trace | None = None
        self.lineage: list[Conversation] = [self, *caller.lineage] if caller else [self]
        self.span = key if caller else None
        """The span that its ceilings are measured over; `None` for the whole run."""
        self.failure: Exception | None = None
        """Once it is set, the steps in flight finish and no other starts."""
        self.turns = 0
        """Model calls since it began, or since a person last decided on a call."""
        self.was_decided = False
        self.ready: list[ConversationItem] = []
        """While calls wait for a person, the results of their siblings."""
        self._within = within
        self._toolboxes: dict[str, Toolbox] = {}
        self.switch_to(agent, key)

    @property
    def question(self) -> str:
        return request_cleanup.text_of(self.items[self.start]["content"])

    @property
    def window(self) -> list[ConversationItem]:
        """The items, less what has been compacted away."""
        kept, covered = self.cut or ([], 0)
        return [*kept, *self.items[covered:]]

    def switch_to(self, agent: "Agent", key: str) -> None:
        self.agent, self.has_called_a_tool = agent, False
        self.place: Place = (*self._within, (key_for(key, "agent"), "agent", agent.name))

    def label(self, name: str) -> str:
        return name if self.span is None else f"{slug_of(self.agent.name)}/{name}"

    async def toolbox(self) -> Toolbox:
        """What the agent can call today. MCP servers are asked once for each conversation."""
        agent = self.agent
        if agent.name not in self._toolboxes:
            remote = [tool for server in agent.mcp_servers for tool in await server.list_tools()]
            box: Toolbox = {}
            for tool in (*agent.tools, *remote, *agent._transfers):
                if box.setdefault(tool.name, tool) is not tool:
                    raise UserError(
                        f"Agent {agent.name} has two tools called {tool.name}. Give its MCP servers "
                        "different names, as in MCPServer(name=...), to put before their tools' names."
                    )
            self._toolboxes[agent.name] = box
        return self._toolboxes[agent.name]

    def check(self) -> None:
        """Raise if no new step may start."""
        if any(each.failure for each in self.lineage):
            raise Abandoned

    def check_tokens(self) -> None:
        for each in reversed(self.lineage):
            limit = each.starter.max_tokens
            used = self.journal.usage.total_tokens if each.span is None else self.journal.tokens[each.span]
            if limit is not None and used > limit:
                message = f"Agent {each.starter.name} used {used} tokens, over its max tokens of {limit}."
                each.failure = each.failure or MaxTokensExceeded(f"{message} Raise max_tokens to allow more.")
                raise Abandoned

    async def fire(self, event: str, *args: Any, agent: "Agent | None" = None) -> None:
        """Tell the run's hooks, then the agent's."""
        with _user_code.named_errors():
            for hooks in listeners(event, self.shared.hooks, (agent or self.agent).hooks):
                await _user_code.call(getattr(hooks, event), self.shared.context, *args)

    async def fire_once(self, key: str, event: str, *args: Any) -> None:
        """The same, for an event that no step's record stands behind, so it needs one of its own."""
        key, hearing = key_for(key, event), listeners(event, self.shared.hooks, self.agent.hooks)
        if all(type(hooks) is LoggingHooks for hooks in hearing):  # A log line is not worth a write.
            await self.fire(event, *args)
        elif entry := self.journal.find(key):
            self.journal.result(entry)
        else:
            self.check()
            await self.journal.note(key, self.place, event, lambda: self.fire(event, *args))

    async def show(self, name: str, item: ConversationItem) -> None:
        if self.channel is not None:
            await self.channel.hand_over(RunItemStreamEvent(name, item))
