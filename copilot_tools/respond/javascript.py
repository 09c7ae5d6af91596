"""Evaluate one JavaScript expression in QuickJS, which has no files and no network."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from .._extras import require

TIME_LIMIT_SECONDS = 2
MEMORY_LIMIT_BYTES = 128 * 2**20

# The source and the variables arrive as arguments, so neither can break out of the other.
_RUNNER = """(source, variables, unset) => {
  const {parse, stringify} = JSON, {defineProperty, entries, prototype} = Object;
  const {isFinite} = Number, Failure = TypeError, tag = prototype.toString;
  const expression = new Function("return (" + source + "\\n)");
  if (variables === null) return null;
  const isoNow = () => new Date().toISOString(), isoToday = () => isoNow().slice(0, 10);
  const urlEncode = text => {
    if (text === undefined || text === null) throw new Failure(`urlEncode was given ${text}`);
    const escape = mark => "%" + mark.charCodeAt(0).toString(16).toUpperCase();
    return encodeURIComponent(text).replace(/[!'()*]/g, escape);
  };
  for (const name of parse(unset)) if (!(name in globalThis)) globalThis[name] = undefined;
  for (const [name, value] of entries({isoNow, isoToday, urlEncode, ...parse(variables)}))
    defineProperty(globalThis, name, {value, writable: true, configurable: true});
  const result = expression();
  if (result === undefined) throw new Failure("the expression gave undefined");
  return stringify(result, function (key, value) {
    const kind = tag.call(value).slice(8, -1);
    const isJson = kind === "Number" ? isFinite(value)
      : kind === "Undefined" ? tag.call(this) !== "[object Array]"
      : ["Object", "Array", "String", "Boolean", "Null"].includes(kind);
    if (isJson) return value;
    const what = kind === "Number" ? value : kind;
    throw new Failure(`${what}${key ? ` at "${key}"` : ""} is not a JSON value`);
  });
}"""


class Expression:
    """Called with variables, it gives the expression's value. Each call has a new engine.

    A name in `unset` is `undefined`, and no error, for as long as no variable has it.
    """

    def __init__(self, source: str, unset: Collection[str] = ()) -> None:
        self._unset = json.dumps([name for name in unset if name in source])
        self._quickjs = require("quickjs", "js")
        self._source = source.strip().removesuffix(";")
        if not self._source:
            raise ValueError("the expression is empty")
        self._run(None)

    def __call__(self, variables: Mapping[str, Any]) -> Any:
        data = to_jsonable_python(variables, inf_nan_mode="null", serialize_unknown=True)
        return json.loads(self._run(json.dumps(data)))

    def _run(self, variables: str | None) -> Any:
        """With no variables, only check the syntax."""
        context = self._quickjs.Context()
        context.set_memory_limit(MEMORY_LIMIT_BYTES)
        context.set_time_limit(TIME_LIMIT_SECONDS)
        try:
            return context.eval(_RUNNER)(self._source, variables, self._unset)
        except self._quickjs.JSException as error:
            cause = str(error).split("\n    at ")[0].strip()
            if cause == "InternalError: interrupted":
                cause = f"the expression ran for more than {TIME_LIMIT_SECONDS} seconds"
            elif cause == "null" or "out of memory" in cause:
                cause = f"the expression threw null or used over {MEMORY_LIMIT_BYTES >> 20} MB"
            raise ValueError(cause) from None
