"""Keep Claude's thinking blocks valid.

A block is signed together with the system prompt, the tools and every message before it. If any of
those has changed, the API refuses the request, unless the block is left out.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage

PROMPT_DIGEST = "prompt_digest"
"""The key in a reply's `response_metadata` that names the prompt which it answered."""


def _is_signed(block: Any, message: AnyMessage) -> bool:
    provider = str(message.response_metadata.get("model_provider"))
    if not isinstance(block, dict) or provider.startswith(("google", "openai")):
        return False
    block = block.get("value", {}) if block.get("type") == "non_standard" else block
    if block.get("type") == "reasoning":
        return "signature" in block.get("extras", {})
    return block.get("type") in ("thinking", "redacted_thinking", "reasoning_content")


def has_thinking(message: AnyMessage) -> bool:
    """Whether the message holds a signed thinking block."""
    blocks = message.content if message.type == "ai" and isinstance(message.content, list) else ()
    return any(_is_signed(block, message) for block in blocks)


def without_thinking(message: AnyMessage) -> AnyMessage:
    """A copy of the message without its signed thinking blocks."""
    content = [block for block in message.content if not _is_signed(block, message)]
    return message.model_copy(update={"content": content or ""})


def keep_valid(setup: Any, messages: Sequence[AnyMessage]) -> tuple[list[AnyMessage], str]:
    """The messages with only the thinking that is still valid, and the digest of this prompt.

    `setup` stands for the system prompt and the tools.
    """
    running = hashlib.blake2b(json.dumps(setup).encode(), digest_size=8)
    kept = []
    for message in messages:
        stamp = message.response_metadata.get(PROMPT_DIGEST)
        if has_thinking(message) and stamp != running.hexdigest():
            message = without_thinking(message)
        calls = message.tool_calls if isinstance(message, AIMessage) else []
        content = [message.type, message.content, [(c["name"], c["args"]) for c in calls]]
        running.update(json.dumps(content, default=str, sort_keys=True).encode())
        kept.append(message)
    return kept, running.hexdigest()


def breaks_tool_loop(messages: Sequence[AnyMessage], valid: Sequence[AnyMessage]) -> bool:
    """Whether the loop of calls that is under way has lost its thinking, and so cannot go on."""
    for message, kept in zip(reversed(messages), reversed(valid), strict=True):
        if message.type == "human":
            break
        if has_thinking(message) and not has_thinking(kept):
            return True
    return False
