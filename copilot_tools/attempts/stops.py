"""How providers and LangChain's middleware say refused, cut off, limit reached and rejected."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, ToolCall, ToolMessage

from .._services.wrapping import class_names, described, members
from .._text import shorten
from ..tasks.state import is_task_reply
from .endings import Ending
from .history import Turn

# The finish reasons of OpenAI, Anthropic, Google and Bedrock, and LangChain's own names for them.
REFUSED = re.compile(
    "refusal|content_filter|content_filtered|guardrail_intervened|safety|recitation|language|"
    "blocklist|prohibited_content|spii|image_safety|image_prohibited_content|image_recitation|"
    "model_armor|escalation|pup_limited_disabled"
)
CUT_OFF = re.compile(
    "length|max_tokens|max_output_tokens|model_length|context_exceeded|error|pause_turn|"
    "model_context_window_exceeded|server_timeout|compaction|schema_enforcement_failed|"
    "incomplete|failed|cancelled|in_progress|queued|other|image_other|no_image|continuation|"
    "malformed_response|malformed_function_call|unexpected_tool_call|too_many_tool_calls|"
    "missing_thought_signature|insufficient_system_resource|aborted"
)
_REASON_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")
_LIMIT_NOTICE = re.compile(
    r"Model call limits exceeded: |Model call failed after \d+ attempt|(Tool|'.+' tool) call limit "
    r"|Sorry, need more steps to process this request"
)
_GENERATED_ID = re.compile(r"(lc_)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_REFUSAL_ERRORS = {"ModelRefusalError", "ContentFilterFinishReasonError", "PIIDetectionError"}
NO_FINISH_SIGNAL = (
    "The model's stream ended without a finish reason, so its reply may be incomplete. If its "
    "server never sends one, give the model require_finish_signal=False."
)
BLANK_REPLY = "The model's server answered with no content and no finish reason."
GUARDRAIL = "A guardrail stopped the agent."


def _finish_reasons(metadata: Mapping[str, Any]) -> Iterator[str]:
    details = metadata.get("incomplete_details")
    reasons = [metadata.get(key) for key in _REASON_KEYS]
    reasons.append(details.get("reason") if isinstance(details, Mapping) else None)
    # This one says "other" for any ordinary reason that LangChain has not heard of.
    reasons += {metadata.get("normalized_finish_reason")} - {"other"}
    for reason in filter(None, reasons):
        # Merging streamed chunks can repeat it, as in "lengthlength".
        yield re.sub(r"^(.+?)\1+$", r"\1", str(getattr(reason, "name", reason)).lower())


def lacks_finish_signal(reply: AIMessage) -> bool:
    """Whether a provider's reply has no field for why it ended, as when its stream closed early."""
    metadata = reply.response_metadata
    signals = {*_REASON_KEYS, "normalized_finish_reason", "finish_state"}
    return "model_provider" in metadata and signals.isdisjoint(metadata)


def is_blank(reply: AIMessage) -> bool:
    """Whether it is the empty reply that Google's client makes of an error that came as a 200."""
    metadata = reply.response_metadata
    if metadata.get("model_provider") != "google_genai" or metadata.get("prompt_feedback"):
        return False
    has_output = reply.content or reply.tool_calls or reply.invalid_tool_calls
    return not has_output and lacks_finish_signal(reply)


def is_by_model(reply: AIMessage) -> bool:
    """A model's reply has an id from its provider or its run. Any other has a made-up one."""
    return bool(reply.response_metadata) or not _GENERATED_ID.fullmatch(reply.id or "")


def notice_ending(text: str) -> Ending | None:
    """The ending that `text` announces, if LangChain's middleware wrote it in a model's place."""
    return Ending("unfinished", shorten(text, 500)) if _LIMIT_NOTICE.match(text) else None


def reply_ending(reply: AIMessage) -> Ending | None:
    """Why a model's reply is not a whole answer, or `None` if it is one."""
    reasons = list(_finish_reasons(reply.response_metadata))
    refused, cut_off = (next(filter(kind.fullmatch, reasons), None) for kind in (REFUSED, CUT_OFF))
    feedback = reply.response_metadata.get("prompt_feedback")
    blocked = feedback.get("block_reason") if isinstance(feedback, Mapping) else None
    blocks = [b for b in reply.content if isinstance(b, dict) and b.get("type") == "refusal"]
    said = reply.additional_kwargs.get("refusal") or next((b.get("refusal") for b in blocks), "")
    if said or blocks or refused or (blocked and "UNSPECIFIED" not in str(blocked)):
        why = said or reply.text or refused or blocked or "no reason"
        return Ending("stopped", f"The model refused: {shorten(str(why), 500)}")
    if cut_off:
        return Ending("unfinished", f"The model's reply was cut off ({cut_off}).")
    if is_blank(reply):
        return Ending("unfinished", BLANK_REPLY)
    if reply.invalid_tool_calls and not reply.tool_calls:
        return Ending("unfinished", "The model's last tool call was broken, and did not run.")
    return notice_ending(reply.text)


def error_ending(error: BaseException) -> Ending:
    """How an attempt that raised `error` ended."""
    text = described(error)
    error = next(members(error))
    names = class_names(error)
    reply = getattr(error, "ai_message", None)  # a reply that structured output could not parse
    if isinstance(reply, AIMessage) and (ending := reply_ending(reply)):
        return ending
    if names & _REFUSAL_ERRORS or getattr(error, "code", None) == "content_filter":
        return Ending("stopped", text)
    return Ending("unfinished", text, raised=True, feedback=f"It raised {type(error).__name__}.")


def is_veto(answer: ToolMessage) -> bool:
    """Whether a person or a guardrail kept this call from running."""
    if answer.status != "error":
        return False
    veto = r"User rejected the tool call|The tool call `.+` was blocked because"
    marked = answer.additional_kwargs.get("lc_source") == "hitl_interrupt_decision"
    return marked or re.match(veto, answer.text) is not None


def _answered(turn: Turn) -> Iterator[tuple[ToolCall, ToolMessage]]:
    calls = {call["id"]: call for call in turn.calls}
    return ((calls[a.tool_call_id], a) for a in turn.answers if a.tool_call_id in calls)


def veto_ending(turns: Sequence[Turn], noted: str | None = None) -> Ending | None:
    """The ending of an attempt in which a call was rejected. `turns` run from the last back.

    `noted` is a rejection that was seen earlier, which a summary may since have replaced.
    """
    if noted and not any(is_veto(answer) for turn in turns for answer in turn.answers):
        return _doubted(noted)
    allowed_later: list[ToolCall] = []
    doubt = None
    for turn in turns:
        for call, answer in _answered(turn):
            if not is_veto(answer) or call["args"].get("mode") in (
                "add_tasks",
                "get_next",
                "status",
            ):
                continue
            later = [other["args"] for other in allowed_later if other["name"] == call["name"]]
            reason = shorten(answer.text, 500)
            if not later:
                return Ending("stopped", reason)
            if call["args"] not in later:  # nothing shows that it was the same request, corrected
                doubt = _doubted(f"{reason}\nA later, different call of it did run.")
        allowed_later += [
            call
            for call, answer in _answered(turn)
            if answer.status == "success" or is_task_reply(answer)
        ]
    return doubt


def _doubted(reason: str) -> Ending:
    """Only a check can make up for a call that a person rejected, and no retry may."""
    return Ending("finished", doubt=reason, retry="never")
