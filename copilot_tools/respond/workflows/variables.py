"""The values that a workflow file's expressions read as `vars`, and the names that have none."""

import json
import re
from collections.abc import Collection, Mapping
from copy import deepcopy
from difflib import get_close_matches
from typing import Any
from urllib.parse import quote, quote_plus

from ..javascript.expression import in_code
from .spec import Entry, Processor, Spec

_PLATFORM_VARIABLES = {
    "httpResponse",
    "prevBlobs",
    "prevMessage",
    "prevToolCalls",
    "customChannelId",
    "customMessageId",
}


def values_of_variables(spec: Spec, entry: Entry, given: Mapping[str, Any]) -> dict[str, Any]:
    """The file's own values, with those that were given. It raises for a misspelt name."""
    values = {variable.name: variable.value for variable in spec.variables}
    known = set(values).union(*(_keys_read(processor, "vars") for processor in spec.processors))
    for name in given:
        if name not in known:
            raise ValueError(f"the file has no variable {name!r}. {_hint(name, known)}")
    values |= given
    secrets = {variable.name for variable in spec.variables if variable.valueFrom}
    unset = (name for name, value in values.items() if value is None)
    if missing := [name for name in unset if name not in given or name in secrets]:
        raise ValueError(f"the variables {missing} have no value; pass them in `variables=`")
    for processor in spec.run_by(entry):
        if unknown := _keys_read(processor, "vars") - values.keys():
            name = min(unknown)
            raise ValueError(
                f'processor "{processor.name}" reads vars.{name}, which has no value. Declare it '
                f"in the file, or pass it in `variables=`. {_hint(name, values)}"
            )
    return deepcopy(values)


def refuse_misspelt_arguments(spec: Spec, entry: Entry, declared: Collection[str]) -> None:
    """A schema need not list every argument, so only a near miss is refused."""
    for processor in spec.run_by(entry):
        for name in sorted(_keys_read(processor, "prevPayload") - set(declared)):
            if meant := get_close_matches(name, declared, 1, 0.8):
                raise ValueError(
                    f'processor "{processor.name}" reads prevPayload.{name}, which is not in the '
                    f"inputSchema. Is {meant[0]!r} meant?"
                )


def _keys_read(processor: Processor, variable: str) -> set[str]:
    """The keys in `variable.key`, `variable["key"]` and `{key} = variable`, but no method."""
    own = rf"(?<![\w$])(?<![^.]\.){variable}"
    by_key = re.compile(rf"""{own}(?:\??\.([\w$]++)(?!\()|(?:\?\.)?\[["']([^"']+)["']\])""")
    unpacked = re.compile(rf"\{{([\w$\s,:]*)\}}\s*=\s*{variable}(?![\w$.?\[])")
    keys = set()
    for source in (c.expression for c in processor.configs if isinstance(c.expression, str)):
        keys |= {match[1] or match[2] for match in in_code(by_key, source)}
        for match in in_code(unpacked, source):
            keys |= {part.partition(":")[0].strip() for part in match[1].split(",")} - {""}
    return keys


def _hint(name: str, known: Collection[str]) -> str:
    if meant := get_close_matches(str(name), known, 1, 0.7):
        return f"Is {meant[0]!r} meant?"
    return f"The variables are {sorted(known)}."


def secrets_among(spec: Spec, values: Mapping[str, Any]) -> list[str]:
    """Each secret, also as a URL, JSON or a `repr` would have it. The longest come first."""
    forms = set()
    for value in (values[variable.name] for variable in spec.variables if variable.valueFrom):
        if isinstance(value, str) and (text := value.strip()):
            forms |= {text, quote(text, safe=""), quote_plus(text)}
            forms |= {repr(text)[1:-1], json.dumps(text)[1:-1]}
    return sorted(forms, key=len, reverse=True)


def unset_names(spec: Spec) -> set[str]:
    """The variables that an expression may read before any step has set them."""
    names = set(_PLATFORM_VARIABLES)
    for processor in spec.processors:
        if processor.type == "update-context":
            names |= {config.name for config in processor.configs}
        elif processor.result_variable:
            names.add(processor.result_variable)
    return names
