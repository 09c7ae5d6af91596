"""Tell an agent that needs an answer from one that has simply stopped."""

import re
from typing import Literal

_QUESTION = re.compile(
    r"[?？؟](?!\w)|？|\bplease (tell|confirm|provide|specify|choose|clarify|send|give|share)\b"
    r"|\blet me know (which|what|whether|who|when|where|how)\b",
    re.IGNORECASE,
)
_OFFER = re.compile(
    r"\b(anything|something|what) (else|more)\b|\b(shall|should|may|can|want|like|ready)\b[^.?]*"
    r"\b(continue|proceed|go on|go ahead|carry on|keep going|move on|next|the rest|remaining)\b",
    re.IGNORECASE,
)
_REQUEST = re.compile(
    r"\b(which|whose|where|when|how (much|many)|(can|could) you)\b", re.IGNORECASE
)


def kind_of_question(text: str) -> Literal["question", "offer"] | None:
    """Whether a reply asks the user something, or only offers to go on, or does neither."""
    asking = [part for part in re.split(r"(?<=[.!?])\s+|\n", text) if _QUESTION.search(part)]
    if not asking:
        return None
    offers = (_OFFER.search(part) and not _REQUEST.search(part) for part in asking)
    return "offer" if all(offers) else "question"
