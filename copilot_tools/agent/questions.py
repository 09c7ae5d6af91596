"""Tell an agent that needs an answer from one that has simply stopped.

A question has a question mark, or is an English request such as "please confirm". An offer such as
"Shall I continue?" gets one reminder first, and "Anything else?" is no question.
"""

import re
from collections.abc import Sequence
from typing import Any, Literal

from langchain_core.messages import AIMessage

from ..attempts.history import REMINDER_NAME

QUESTION_KEY = "task_question"
"""The key in a closing summary's `response_metadata` for the kind of question that it passes on."""
_QUOTATION = re.compile(r'"[^"\n]*"|“[^”\n]*”')
_QUESTION = re.compile(
    r"[?？؟](?!\w)|？|\bplease (tell|confirm|provide|specify|choose|clarify|send|give|share)\b"
    r"|\blet me know (which|what|whether|who|when|where|how)\b",
    re.IGNORECASE,
)
_COURTESY = re.compile(
    r"\b(anything|something|what) (else|more)\b|\b(any|other|more|further) questions\b"
    r"|\bhow (else )?(can|may) i (help|assist)\b",
    re.IGNORECASE,
)
_OFFER = re.compile(
    r"\b(shall|should|may|can|want|like|ready)\b[^.?]*"
    r"\b(continue|proceed|go on|go ahead|carry on|keep going|move on|next|the rest|remaining)\b",
    re.IGNORECASE,
)
_REQUEST = re.compile(
    r"\b(which|whose|where|when|how (much|many)|(can|could) you)\b", re.IGNORECASE
)


def kind_of_question(text: str) -> Literal["question", "offer"] | None:
    """Whether a reply asks the user something, or only offers to go on, or does neither."""
    asking = list(filter(_asks, _sentences(text)))
    if not asking:
        return None
    offers = (_OFFER.search(part) and not _REQUEST.search(part) for part in asking)
    return "offer" if all(offers) else "question"


def only_asks(text: str) -> bool:
    """Whether a reply is nothing but questions, and so claims nothing."""
    return kind_of_question(text) == "question" and all(map(_asks, _sentences(text)))


def closing_question(messages: Sequence[Any]) -> Literal["question", "offer"] | None:
    """The kind of question on which an agent has ended its turn, if it has."""
    for message in reversed(messages):
        if not isinstance(message, AIMessage) or message.tool_calls:
            break
        if message.name != REMINDER_NAME:
            return kind_of_question(message.text)
        if QUESTION_KEY in message.response_metadata:
            return "offer" if message.response_metadata[QUESTION_KEY] == "offer" else "question"
    return None


def texts_in(data: Any) -> str:
    """The texts in a structured response, as JSON data, with each on a line of its own."""
    if isinstance(data, dict | list):
        items = data.values() if isinstance(data, dict) else data
        return "\n".join(filter(None, map(texts_in, items)))
    return data if isinstance(data, str) else ""


def _sentences(text: str) -> list[str]:
    own_words = _QUOTATION.sub("it", text)
    return [part for part in re.split(r"(?<=[.!?])\s+|\n", own_words) if part.strip()]


def _asks(sentence: str) -> bool:
    is_courtesy = _COURTESY.search(sentence) and not _REQUEST.search(sentence)
    return bool(_QUESTION.search(sentence)) and not is_courtesy
