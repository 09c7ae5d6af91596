"""Say whose a call is, who will send it, and whether the rules around it allow it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any
from uuid import uuid4

from langchain_core.runnables import ensure_config

from ..._errors import SetupError
from ..._langgraph.nodes import keep_out_of_cache, read_running_state
from ..._refused import Refused
from ..._steps import Steps
from ...tasks.records import HeldCall
from ...tasks.state import LIST_KEYS, has_lists, holds_records, read_queue
from ...verify.calls import WHERE_TO_LIST, Ruling, judge_call
from ...verify.report.redaction import Redactor
from ...verify.rules.kinds import Require
from ...verify.spec import Spec
from .calls import CALL_VERSION, learn_from, opened_calls
from .held import HeldCalls, lock

_NO_TASK = (
    "This call is refused, because it belongs to no task. Add a task for it if there is none, take "
    "that with get_next, and then send the call again."
)


class Kind(Enum):
    """What a scope is around."""

    TASK = auto()  # an attempt at a task
    RUN = auto()  # a turn of a verified graph
    TRIAL = auto()  # the same in `run_trials`, which holds every call and sends none
    RULES = auto()  # the middleware's tool call for no task of its own, which only adds rules


@dataclass(eq=False)
class CallScope:
    """The work that the running code is a part of."""

    kind: Kind
    key: str
    """The task's idempotency key, or the id of the turn's start."""
    effects: Mapping[str, Any]
    """Those that are listed for this work, by name."""
    spec: Spec
    held: HeldCalls
    beside: Mapping[Any, HeldCalls] = field(default_factory=dict)
    """The other calls of the same work, where each tool call has a scope of its own."""
    needs_task: bool = False
    """Whether its rules are a function of a task, and there is none."""
    parent: "CallScope | None" = field(default_factory=lambda: current_scope.get())

    def __getstate__(self) -> dict[str, Any]:
        """Another process has its own copy of each effect, and needs no more than the names."""
        spec = self.spec if self.effects or self.kind is Kind.TRIAL else Spec()
        spec = replace(spec, rules=spec.rules.before_commit())
        return {**vars(self), "effects": dict.fromkeys(self.effects), "spec": spec}

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make the calls of this block this scope's."""
        token = current_scope.set(self)
        is_needed = self.kind is not Kind.RULES and (self._is_watching or self.parent)
        try:
            with self.held.listening() if is_needed else nullcontext():
                yield
        finally:
            current_scope.reset(token)

    @property
    def _is_watching(self) -> bool:
        return bool(self.effects) or self.kind is Kind.TRIAL

    def _outwards(self) -> list["CallScope"]:
        return [self, *(self.parent._outwards() if self.parent else ())]

    def hold(self, effect: Any, values: Mapping[str, Any]) -> None:
        """Add a call to the work's, unless a rule refuses it."""
        try:
            sender = self._sender_of(effect)
            sender._refuse_later_checks(effect)
            args, objects = effect.arguments.stored(values)
        except SetupError as mistake:
            self.held.mistake = mistake
            raise
        keep_out_of_cache(ensure_config())  # a cached node would not make its call again
        call: HeldCall = {
            "version": CALL_VERSION,
            "id": uuid4().hex[:16],
            "name": effect.name,
            "args": args,
            "objects": objects,
            "sender": sender.key,
            "nodes": [],
        }
        if all(scope.kind is not Kind.TASK for scope in self._outwards()):
            call |= _task_in_state()
        with lock:
            if self.held.is_closed:
                raise Refused("This call is refused, because the work that it is for has ended.")
            if self._was_made_in_earlier_turn(call):
                return
            broken, asked = self._judge([call])
            self.held.last_refused = effect.name if broken else None
            if broken:
                self.held.refusals.append(broken)
                raise Refused(broken)
            if asked := asked or effect.consent:
                call["asked"] = asked
            self.held.add(call)

    def take_over(
        self, key: str, calls: Sequence[HeldCall], spec: Spec, *, is_of_node: bool = False
    ) -> Steps[str | None]:
        """Add the calls of work inside this one that has passed its checks, or say why not.

        They are judged once more, since other work may have been accepted in the meantime.
        """
        with lock:
            self.held.replace(key, [], is_of_node=False)
            rulings = (self._judge(calls[: n + 1], key, spec.goals) for n in range(len(calls)))
            broken = next((ruling.broken for ruling in rulings if ruling.broken), None)
            self.held.replace(key, [] if broken else calls, is_of_node=is_of_node)
        yield from self.held.save()
        return broken

    def _sender_of(self, effect: Any) -> "CallScope":
        """Nothing inside a task may send, since that task has yet to be checked."""
        scopes = self._outwards()[::-1]
        if trial := next((scope for scope in scopes if scope.kind is Kind.TRIAL), None):
            return trial
        if self.needs_task and self._lists(effect):
            raise Refused(_NO_TASK)
        task = next((scope for scope in scopes if scope.kind is Kind.TASK), None)
        runs = scopes[: scopes.index(task)] if task else scopes
        for scope in [*filter(None, [task]), *runs]:
            if scope.kind is not Kind.RULES and scope._lists(effect):
                return scope
        if task is None and self._lists(effect):
            raise Refused(_NO_TASK)
        if any(scope._lists(effect) for scope in scopes):
            advice = "List it in `effects=` of the task_workers around this, too."
        elif any(effect.name in scope.effects for scope in scopes):
            advice = "Another effect of that name is listed. Make the effect once, and share it."
        else:
            advice = WHERE_TO_LIST
        raise SetupError(
            f"The effect {effect.name} did not run, as nothing would send it. {advice}"
        )

    def _refuse_later_checks(self, effect: Any) -> None:
        for scope in self._outwards()[1:]:
            if scope._lists(effect) and scope.spec.rules.of_kind(Require):
                raise SetupError(
                    f"A Require of with_verification would be judged after a task had sent its "
                    f"call of {effect.name}. List that effect only there, or only for tasks."
                )

    def _was_made_in_earlier_turn(self, call: HeldCall) -> bool:
        """A model that has been told to go ahead often makes its call again."""
        earlier = (c for held in (*self.beside.values(), self.held) for c in held.calls)
        same = (c for c in earlier if "waited" in c and c["name"] == call["name"])
        return any(opened_calls([c]) == opened_calls([call]) for c in same)

    def _lists(self, effect: Any) -> bool:
        return effect.name in self.effects and self.effects[effect.name] in (effect, None)

    def _judge(self, new: Sequence[HeldCall], key: str = "", goals: Sequence[Any] = ()) -> Ruling:
        """Judge the last of these calls, which are from the work `key`, by each scope's rules."""
        call = new[-1]
        known = {each["id"]: each for each in new}
        inner = {key}
        asked = None
        scopes = self._outwards()
        has_limit = any(scope.spec.rules.at_most for scope in scopes)
        for scope in scopes:
            holders = [*scope.beside.values(), scope.held] if has_limit else []
            earlier = (c for held in holders for c in held.calls if c.get("from") not in inner)
            known = {each["id"]: each for each in earlier} | known
            goals = scope.spec.goals or goals
            is_last_check = call["sender"] in inner
            inner.add(scope.key)
            if not scope._is_watching or not (
                scope.spec.rules or scope.spec.redacted or is_last_check
            ):
                continue
            counted = [c for c in known.values() if scope.spec.rules.at_most and c is not call]
            calls = opened_calls([*counted, call])
            ruling = judge_call(scope.spec, calls, goals, is_last_check=is_last_check)
            if ruling.broken:
                return Ruling(self._refusal(call, ruling.broken))
            asked = asked or ruling.asked
        return Ruling(asked=asked)

    def _refusal(self, call: HeldCall, rule: str) -> str:
        redactor = Redactor(p for scope in self._outwards() for p in scope.spec.redacted)
        learn_from([call], redactor)
        opening = f"This call of {call['name']} is refused, and will not be sent."
        return f"{opening}\nBroken rule: {redactor.scrub(rule)}"


def _task_in_state() -> Any:
    """The bare task tool has no scope, so its current task is read from the graph's state."""
    values = read_running_state(("tasks", *LIST_KEYS))
    is_queue = has_lists(values) or holds_records(values.get("tasks"))
    task = read_queue(values).current if is_queue else None
    if task is None:
        return {}
    return {"task": task["title"] if has_lists(values) else task["id"]}


current_scope: ContextVar[CallScope | None] = ContextVar("call_scope", default=None)
