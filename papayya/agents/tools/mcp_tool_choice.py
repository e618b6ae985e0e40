"""Which of an MCP server's tools an agent gets, and which of them need approval."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from papayya.agents.tools.approval_rules import ApprovalRule
from papayya.errors import UserError

NeedsApproval = bool | ApprovalRule | Collection[str] | Mapping[str, bool | ApprovalRule]

_OTHER_TOOLS = "*"


class ToolChoice:
    """The options of `MCPServer` that name tools. The names are the server's own, without any prefix."""

    def __init__(
        self, allowed: Collection[str] | None, blocked: Collection[str] | None, needs_approval: NeedsApproval
    ) -> None:
        """Raises `UserError` if an option has the wrong form."""
        self._allowed = None if allowed is None else _names("allowed_tools", allowed)
        self._blocked = [] if blocked is None else _names("blocked_tools", blocked)
        self.approvals = _approvals(needs_approval)
        """The value of `needs_approval` for each tool that is named, and under `*` for the others."""

    @property
    def filters(self) -> list[object]:
        """What tells this choice of tools from another. It is empty if every tool is offered."""
        if self._allowed is None and not self._blocked:
            return []
        return [self._allowed and sorted(self._allowed), sorted(self._blocked)]

    def offers(self, name: str) -> bool:
        return name not in self._blocked and (self._allowed is None or name in self._allowed)

    def approval_of(self, name: str) -> bool | ApprovalRule:
        return self.approvals.get(name, self.approvals.get(_OTHER_TOOLS, False))

    def check_against(self, server: str, tools: list[str]) -> None:
        """Raise `UserError` for a name that is not among the server's tools.

        The tool may have been misspelt or renamed. Ignoring the name would leave that tool unguarded.
        """
        named = {
            "allowed_tools": self._allowed or [],
            "blocked_tools": self._blocked,
            "needs_approval": [name for name in self.approvals if name != _OTHER_TOOLS],
        }
        for option, names in named.items():
            for name in (name for name in names if name not in tools):
                near = difflib.get_close_matches(name, tools, 1)
                guess = f" Did you mean {near[0]!r}?" if near else ""
                raise UserError(
                    f"MCP server {server} has no tool {name!r}, which {option} names.{guess} "
                    f"Use the server's own names: {', '.join(tools) or 'it has no tools'}."
                )


def _is_names(given: Any) -> bool:
    return isinstance(given, list | tuple | set | frozenset) and all(isinstance(name, str) for name in given)


def _names(option: str, given: Collection[str]) -> list[str]:
    if not _is_names(given):
        raise UserError(
            f'MCPServer: {option} takes a list of names, as in {option}=["search"], not {given!r}.'
        )
    return list(given)


def _approvals(given: Any) -> dict[str, bool | ApprovalRule]:
    if isinstance(given, bool | ApprovalRule):
        return {_OTHER_TOOLS: given}
    if _is_names(given):
        return dict.fromkeys(given, True)
    is_by_name = isinstance(given, Mapping) and _is_names(list(given))
    if is_by_name and all(isinstance(rule, bool | ApprovalRule) for rule in given.values()):
        return dict(given)
    raise UserError(
        "MCPServer: needs_approval takes True, False, or a function under @approval. To choose by tool, give "
        'a list of names, or a dict with one of those values for each name, as in {"delete": True}.'
    )
