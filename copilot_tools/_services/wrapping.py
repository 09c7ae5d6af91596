"""Find the errors inside an error."""

import re
from collections.abc import Iterator

_MOST_CAUSES = 12
# HTTP clients quote the whole URL, with its password and any key in its query.
_KEY_IN_URL = re.compile(
    r"(://[^\s/:@]*:)[^\s/@]+(?=@)|"
    r"([?&][\w.-]*(?:key|token|secret|password|sig|signature|credential|auth)=)[^\s&'\"]+",
    re.IGNORECASE,
)


def members(error: BaseException) -> Iterator[BaseException]:
    """The errors in an exception group, at any depth. Any other error is its own only member."""
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from members(member)
    else:
        yield error


def causes(error: BaseException) -> list[BaseException]:
    """The error, and then what it wraps, from the outside in. A group ends the list."""
    chain = [error]
    while len(chain) < _MOST_CAUSES and not isinstance(error, BaseExceptionGroup):
        # Not `__context__`: an error that was handled says nothing of what followed it.
        wrapped = [error.__cause__, getattr(error, "reason", None), *error.args[:1]]
        cause = next((each for each in wrapped if isinstance(each, BaseException)), None)
        if cause is None or any(cause is earlier for earlier in chain):
            break
        chain.append(error := cause)
    return chain


def class_names(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def described(error: BaseException) -> str:
    """The error's class and message. A group's own message would name no cause."""
    texts = (f"{type(member).__name__}: {member}" for member in members(error))
    return "; ".join(list(dict.fromkeys(texts))[:5])


def without_keys(text: str) -> str:
    """An error's text with no key in a URL. Mask known secrets first: this could cut one in two."""
    return _KEY_IN_URL.sub(r"\1\2<secret>", text)
