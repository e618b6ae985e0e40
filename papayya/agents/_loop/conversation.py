"""What the turn loop holds while it runs: the state of the whole run, and that of each conversation."""

from dataclasses import dataclass
from typing import Any

from papayya.agents import _user_code
from papayya.agents._loop.approval_wait import Decisions
from papayya.agents._loop.journal import Journal, key_for
from papayya.agents._loop.step_notes import Place
from papayya.agents._run_context.run_context import RunContext
from papayya.agents.definition import AgentDefinition, Transfer
from papayya.agents.hooks import HookEvent, Hooks, LoggingHooks, listeners
from papayya.agents.stream_events import EventChannel, RunItemStreamEvent
from papayya.agents.subagents import slug_of
from papayya.agents.tools.function_tool import FunctionTool
from papayya.context.sessions import Session
from papayya.durable._waits.item_stream import ItemStream
from papayya.errors import MaxTokensExceeded, UserError
from papayya.models._wire import request_cleanup
from papayya.models.interface import ConversationItem, Model
from papayya.tracing.spans import Trace

Toolbox = dict[str, FunctionTool | Transfer]


@dataclass(frozen=True)
class SharedState:
    """What a run's conversation and those of its delegates have in common."""

    journal: Journal
    context: RunContext[Any]
    hooks: Hooks[Any]
    decisions: Decisions
    model: Model | None
    """The model that takes the place of every agent's own, as under `testing.offline`."""
    is_unattended: bool
    """Nobody can approve a call, and nothing is added to memory, as in an evaluation."""


class Abandoned(BaseException):
    """Unwinds one branch of a conversation after the conversation has failed elsewhere."""


class Conversation:
    """The run's own conversation, or the conversation of one call of a delegate."""

    def __init__(
        self,
        shared: SharedState,
        agent: AgentDefinition,
        items: list[ConversationItem],
        key: str,
        *,
        caller: "Conversation | None" = None,
        within: Place = (),
        channel: EventChannel | None = None,
        session: Session | None = None,
    ) -> None:
        """`items` ends with the message to answer. A delegate has a `caller`, and lies `within` its spans."""
        self.shared, self.journal, self.channel, self.session = shared, shared.journal, channel, session
        self.items, self.key = items, key
        self.first_agent = agent
        """Its ceilings, memory, knowledge and compactor apply even after a handoff."""
        self.lineage: list[Conversation] = [self, *caller.lineage] if caller else [self]
        """This conversation and its callers. The run's own is last."""
        self.span_id = key if caller else None
        """The span that a delegate's ceilings are measured over. It is `None` for the run's own."""
        seconds_left = agent.timeout and agent.timeout - self.journal.seconds_in(self.span_id)
        self.time_limit = self.journal.attempt.waits.time_limits.timeout(seconds_left)
        self.stream: ItemStream | None = None
        """Where other processes follow the run's own conversation, if a worker runs it."""
        self.start = len(items) - 1
        """The position in `items` of the message to answer."""
        self.speakers: list[str] = []
        """For each reply of the model since that message, the name of the agent that made it."""
        self.retrieved: list[ConversationItem] = []
        """The messages that memory and knowledge add to the model's input."""
        self.compaction: tuple[list[ConversationItem], int] | None = None
        """What the compactor last kept, and how many of `items` that replaces."""
        self.compacted_history: list[ConversationItem] | None = None
        """What replaces the whole history, if the run has answered and anything was compacted."""
        self.trace: Trace | None = None
        """The run's trace, once it has ended or paused."""
        self.failure: Exception | None = None
        """Once this is set, the steps in flight finish and no other step starts."""
        self.turns = 0
        """The model calls since the conversation began, or since a person last decided on a call."""
        self.was_decided = False
        """Whether any of its tool calls waited for a person."""
        self.ready_results: list[ConversationItem] = []
        """While some calls of a reply wait for a person, the results of its other calls."""
        self._within = within
        self._toolboxes: dict[str, Toolbox] = {}
        self.switch_to(agent, key)

    @property
    def question(self) -> str:
        """The text of the message to answer."""
        return request_cleanup.text_of(self.items[self.start]["content"])

    @property
    def window(self) -> list[ConversationItem]:
        """The items that remain after compaction."""
        kept, covered = self.compaction or ([], 0)
        return [*kept, *self.items[covered:]]

    def prepend_history(self, history: list[ConversationItem]) -> None:
        self.items[:0] = history
        self.start += len(history)

    def switch_to(self, agent: AgentDefinition, key: str) -> None:
        """Give the conversation to an agent, whose span gets an id that derives from `key`."""
        self.agent, self.has_called_a_tool = agent, False
        self.place: Place = (*self._within, (key_for(key, "agent"), "agent", agent.name))

    def label(self, name: str) -> str:
        """Return a step's label, which in a delegate starts with the delegate's name."""
        return name if self.span_id is None else f"{slug_of(self.agent.name)}/{name}"

    async def toolbox(self) -> Toolbox:
        """Return what the agent can call, by name. MCP servers are asked once for each conversation."""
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

    def fail(self, error: Exception) -> None:
        """Start no more steps in this conversation or its delegates. The first failure is reported."""
        self.failure = self.failure or error

    def stop_if_failed(self) -> None:
        if any(each.failure for each in self.lineage):
            raise Abandoned

    def check_tokens(self) -> None:
        """Fail the outermost conversation in the lineage that has passed its `max_tokens`."""
        for each in reversed(self.lineage):
            name, limit, span_id = each.first_agent.name, each.first_agent.max_tokens, each.span_id
            used = self.journal.usage.total_tokens if span_id is None else self.journal.tokens[span_id]
            if limit is not None and used > limit:
                message = f"Agent {name} used {used} tokens, over its max tokens of {limit}."
                each.fail(MaxTokensExceeded(f"{message} Raise max_tokens to allow more."))
                raise Abandoned

    async def call_hooks(self, event: HookEvent, *args: Any, agent: AgentDefinition | None = None) -> None:
        """Call the run's hooks, and then those of `agent`, which is by default the current one."""
        with _user_code.wrap_errors():
            for hooks in listeners(event, self.shared.hooks, (agent or self.agent).hooks):
                await _user_code.call(getattr(hooks, event), self.shared.context, *args)

    async def call_hooks_once(self, key: str, event: HookEvent, *args: Any) -> None:
        """Call the hooks in a step of their own, for an event that no other record would show as done."""
        key, listening = key_for(key, event), listeners(event, self.shared.hooks, self.agent.hooks)
        if all(type(hooks) is LoggingHooks for hooks in listening):  # A log line is not worth a write.
            await self.call_hooks(event, *args)
        elif entry := self.journal.find(key):
            self.journal.result(entry)
        else:
            self.stop_if_failed()
            await self.journal.internal_step(key, self.place, event, lambda: self.call_hooks(event, *args))

    async def emit(self, name: str, item: ConversationItem) -> None:
        """If the run is streamed, send a `RunItemStreamEvent` and wait until it has been read."""
        if self.channel is not None:
            await self.channel.send_and_wait(RunItemStreamEvent(name, item))
