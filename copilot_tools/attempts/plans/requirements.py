"""A dry run and a second opinion run the tools for real. Refuse what could not be taken back."""

from ..._errors import SetupError
from ..._text import some
from ...tasks import context
from ...verify.worlds.recording import Recording, writers
from ..checks import TaskChecker
from ..history import is_bookkeeping
from ..log import NOT_REPEATABLE
from ..runner import Runner

_PLANS = "A dry run or a second opinion"


def refuse_what_cannot_be_planned(checker: TaskChecker, runners: list[Runner]) -> None:
    """Raise, when the graph is built, for a world or for code whose work would take effect."""
    if checker.world is None and not checker.effects:
        raise SetupError(f"{_PLANS} needs `world=Journal(engine)` or `effects`, to hold work back.")
    if checker.world is not None and not checker.records:
        raise SetupError(
            f"{_PLANS} must roll its work back, which a {type(checker.world).__name__} cannot. "
            "Use world=Journal(engine), or effects alone."
        )
    for runner in runners:
        if checker.records and not runner.is_atomic:
            raise SetupError(f"{_PLANS} must roll its work back, so it cannot have `atomic=False`.")
        if names := _not_repeatable(runner):
            raise SetupError(NOT_REPEATABLE.format(some(names, 20)))


def _not_repeatable(runner: Runner) -> list[str]:
    worker = runner.worker
    names = [] if worker.shows_calls else [worker.name]
    names += [name for name, t in worker.tools.items() if not is_bookkeeping(name, t.metadata)]
    names += sorted(node.rpartition("|")[2] for node in worker.user_nodes)
    return [name for name in dict.fromkeys(names) if not runner.limits.repeatable.covers(name)]


def refuse_writes_that_would_stay(checker: TaskChecker, recording: Recording | None) -> None:
    """Raise, before a worker starts, if the work around it would keep what it writes."""
    if checker.world is None and (writers.get() or context.watched_worlds.get()):
        raise SetupError(
            f"{_PLANS} cannot roll back the world that is watched around it. Give these workers "
            "that journal as their `world`."
        )
    if checker.world is not None and not (recording and recording.is_atomic):
        raise SetupError(
            f"{_PLANS} needs a transaction of its own. This task runs inside another's attempt, "
            "or was begun outside a transaction."
        )
