"""Check a processor's configs, and turn each into a function of the variables."""

import json
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from itertools import product
from typing import Any, TypeAlias

from ..javascript.expression import Expression
from .http import SETTINGS
from .spec import Config, Processor

Value: TypeAlias = Callable[[Mapping[str, Any]], Any]

_RESERVED = ("prevPayload", "vars")
_PUSH_MESSAGE = ("message", "template", "flush")


def values_of(processor: Processor, unset: Collection[str]) -> dict[str, Value]:
    """Its configs by name. The variables in `unset` are `undefined` until they have a value."""
    configs = [config for config in processor.configs if not _is_idle(config, processor)]
    _check_configs(processor.type, [config.name for config in configs])
    is_request = processor.type == "http-request"
    return {c.name: _value(c, unset, is_request and c.name not in SETTINGS) for c in configs}


def _is_idle(config: Config, processor: Processor) -> bool:
    """Asgard's editor writes these on a Response, where they do nothing."""
    is_default = config.value in ("", False, "false") and config.name in _PUSH_MESSAGE
    return processor.type == "push-message" and (is_default or config.name == "isDebug")


def _check_configs(kind: str, names: list[str]) -> None:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"the config `{repeated[0]}` appears twice")
    if kind == "update-context" and (reserved := set(names) & set(_RESERVED)):
        raise ValueError(f"`{reserved.pop()}` is set by the workflow and cannot be replaced")
    for setting, name in product(SETTINGS, names) if kind == "http-request" else ():
        if name != setting and name.lower().replace("_", "") == setting.lower():
            raise ValueError(f"`{name}` would be sent as a header. Is `{setting}` meant?")
    if kind == "http-request" and "url" not in names:
        raise ValueError("an http-request needs a `url`")
    if kind == "push-message":
        if others := [name for name in names if name != "payload"]:
            raise ValueError(
                f"`{others[0]}` is refused. In an automation_tool workflow `push-message` is "
                "Response, which returns only a `payload` to the calling agent; `message`, "
                "`template` and `flush` belong to Push Message, which talks to a user in a bot"
            )
        if not names:
            raise ValueError("a Response needs a `payload`")


def _value(config: Config, unset: Collection[str], is_header: bool) -> Value:
    if config.template is not None:
        raise ValueError(
            f"`{config.name}` uses a `template` (Handlebars), which is not run; use an `expression`"
        )
    if (config.value is None) == (config.expression is None):
        raise ValueError(f"`{config.name}` needs either a `value` or an `expression`")
    if config.expression is None:
        is_unquoted = is_header and isinstance(config.value, int | float)
        return lambda _: json.dumps(config.value) if is_unquoted else deepcopy(config.value)
    source = config.expression
    try:
        return Expression(source if isinstance(source, str) else json.dumps(source), unset)
    except ValueError as error:
        raise ValueError(f"`{config.name}`: {error}") from None
