"""The error for something that an agent may not do."""

from ._langgraph.errors import ErrorForTheModel


class Refused(ErrorForTheModel):
    """Raised in a tool for a call of an effect, a statement or a commit that is not allowed.

    What was refused has not been held or stored. `ToolNode`, `create_agent` and LangChain's SQL
    toolkit all give the message to the model as the tool's error. One that a journal raises is
    also a `SQLAlchemyError`.

    Args:
        message: What was refused, and why.

    >>> from copilot_tools import effect, task_workers
    >>> from copilot_tools.verify import Forbid
    >>> @effect
    ... def pay(cents: int) -> None: ...
    >>> def worker(state):
    ...     try:
    ...         pay(500)
    ...     except Refused as error:
    ...         print(error)
    >>> _ = task_workers(worker, effects=[pay], rules=[Forbid(pay)]).invoke({"tasks": ["Pay"]})
    This call of pay is refused, and will not be sent.
    Broken rule: It is forbidden to call pay.
    """
