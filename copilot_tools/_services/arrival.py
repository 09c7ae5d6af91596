"""Tell whether an error shows that a request was not carried out."""

import traceback

from .replies import status_of
from .wrapping import causes, class_names

NOT_CONNECTED = {
    "ConnectionRefusedError",
    "gaierror",
    "ConnectError",
    "ConnectTimeout",
    "PoolTimeout",
    "NewConnectionError",
    "ClientConnectorError",
}
_RATE_LIMITED = {"ModelRateLimitError", "RateLimitError"}


def never_arrived(error: BaseException) -> bool:
    """Whether the error shows that a request was not carried out, and may be later."""
    for cause in causes(error):
        if isinstance(cause, BaseExceptionGroup):
            return all(map(never_arrived, cause.exceptions))
        if _follows_a_redirect(cause):  # so an earlier request did arrive
            return False
        if status := status_of(cause):
            return status == 429
        if class_names(cause) & (NOT_CONNECTED | _RATE_LIMITED):
            return True
    return False


def _follows_a_redirect(error: BaseException) -> bool:
    """A reply lists the earlier ones. An error with no reply shows them only in its traceback."""
    response = getattr(error, "response", None)
    if any(getattr(holder, "history", None) for holder in (error, response)):
        return True
    for frame, _ in traceback.walk_tb(error.__traceback__):
        is_client = frame.f_globals.get("__name__", "").startswith(("httpx", "aiohttp"))
        if is_client and frame.f_locals.get("history"):
            return True
        if frame.f_code.co_name in ("resolve_redirects", "http_error_302"):  # requests, urllib
            return True
    return False
