"""The arguments of one call of `Agent.run`, checked before anything runs."""

from typing import Any, TypedDict

from papayya._util.options import refuse_unknown
from papayya.agents._run.run_input import RunInput, checked_message, checked_session
from papayya.agents._setup import setting_checks
from papayya.agents.definition import AgentDefinition
from papayya.agents.hooks import Hooks, check_hooks
from papayya.agents.run_state import RunState
from papayya.errors import UserError


class RunOptions(TypedDict, total=False):
    """The keyword options of `Agent.run`, `run_sync` and `run_streamed`."""

    user_id: str | None
    """Whose memories the run uses. The default is the session's user. Tools find it in `ctx.user_id`."""
    run_id: str | None
    """The id of the run's item. Calling again with the same id continues that run, or returns its result."""
    item_id: str | None
    """Your own key for the item, by which you can look it up."""
    partition_key: str | None
    """The tenant that the item belongs to."""


class RunCall:
    """A call of `Agent.run` whose arguments have been checked. Pass it to `Runner` to make it."""

    def __init__(
        self,
        agent: AgentDefinition,
        message: Any,
        context: Any = None,
        hooks: Hooks[Any] | None = None,
        session: Any = None,
        options: RunOptions | None = None,
        *,
        is_unattended: bool = False,
    ) -> None:
        """With `is_unattended`, as in an evaluation, a pause parks nothing and no memory is added."""
        self.agent, self.hooks, self.is_unattended = agent, hooks, is_unattended
        self.options = options = options or RunOptions()
        refuse_unknown("Agent.run", options, RunOptions)
        check_hooks(hooks, "Agent.run")
        setting_checks.refresh(agent)
        self.state = state = message if isinstance(message, RunState) else None
        """The state that the call resumes, if it was given one in place of a message."""
        self.run_id = state.run_id if state else options.get("run_id")
        if isinstance(message, RunInput):  # A host has read it from an item, and checked it.
            self.input = message
        elif state is None:
            if not isinstance(user_id := options.get("user_id"), str | None):
                raise UserError(f"user_id must be a string or None, not {user_id!r}. Pass str(user_id).")
            session = checked_session(session, user_id)
            user_id = getattr(session, "user_id", None) if user_id is None else user_id
            self.input = RunInput(checked_message(message), [], context, user_id, session)
        elif context is not None or options.get("run_id") not in (None, state.run_id):
            raise UserError("A RunState brings its own context and run_id. Leave those out when you resume.")
        else:
            self.input = state._input_for(agent, session)
