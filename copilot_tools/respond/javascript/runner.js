// Runs one expression, and gives its value as JSON, or null if it read a value that was left out.
// The source and the variables arrive as arguments, so neither can break out of the other.
(source, variables, gaps, unset) => {
  const {parse, stringify, rawJSON} = JSON;
  const {defineProperty, defineProperties, getOwnPropertyDescriptors, prototype} = Object;
  const {Number, BigInt, Date, String} = globalThis;  // a variable may take their names
  const {isFinite, isSafeInteger} = Number;
  const Failure = TypeError;
  const longDecimals = new Map();
  const expression = new Function("return (" + source + "\n)");
  if (variables === null) return null;

  // A decimal with more digits than a number holds. It can be passed on, or put in a text.
  class LongDecimal {
    #text;
    constructor(text) { this.#text = text; }
    toJSON() { return rawJSON(this.#text); }
    toString() { return this.#text; }
    toFixed(places) { return Number(this.#text).toFixed(places); }
    [Symbol.toPrimitive](hint) {
      if (hint === "string") return this.#text;
      throw new Failure("a decimal has more digits than a number holds; use `${…}` or parseFloat");
    }
  }

  const digits = text => text.replace(/e.*|\D/gi, "").replace(/^0+|0+$/g, "");
  const exactNumber = text => {
    const number = Number(text);
    if (/^-?\d+$/.test(text)) return isSafeInteger(number) ? number : BigInt(text);
    if (digits(text) === digits(String(number))) return number;
    const value = `${number} ${digits(text)}`;  // equal ones are one object, so that === holds
    if (!longDecimals.has(value)) longDecimals.set(value, new LongDecimal(text));
    return longDecimals.get(value);
  };

  const refuseLargeWhole = (convert, self, args) => {
    const number = Reflect.apply(convert, self, args);
    const isWhole = typeof args[0] !== "number" && /^\s*[-+]?\d+\s*$/.test(String(args[0]));
    if (!isWhole || !(Math.abs(number) > Number.MAX_SAFE_INTEGER)) return number;
    throw new Failure(`${convert.name} would round a number past 2^53; keep it a BigInt or a text`);
  };
  for (const name of ["Number", "parseInt", "parseFloat"])
    globalThis[name] = new Proxy(globalThis[name], {apply: refuseLargeWhole});
  Object.assign(Number, {parseInt: globalThis.parseInt, parseFloat: globalThis.parseFloat});

  const place = key => key ? ` at "${key}"` : "";

  // JSON's own functions would round a long number, and write null for a NaN or a bad date.
  const exactValue = (holder, key, value) => {
    if (typeof value === "bigint") return rawJSON(String(value));
    const isBad = value === null ? holder[key] instanceof Date
      : typeof value === "number" && !isFinite(value);
    if (isBad) throw new Failure(`${holder[key]}${place(key)} is not a JSON value`);
    return value;
  };
  JSON.stringify = (given, replacer, space) => {
    if (Array.isArray(replacer)) return stringify(JSON.parse(JSON.stringify(given)), replacer, space);
    return stringify(given, function (key, value) {
      return exactValue(this, key, replacer ? replacer.call(this, key, value) : value);
    }, space);
  };
  JSON.parse = (text, reviver) => {
    if (!/[\d.]{16}|\d[eE][-+]?\d{3}/.test(text)) return parse(text, reviver);
    return parse(text, function (key, value, context) {
      if (typeof value === "number" && context.source) value = exactNumber(context.source);
      return reviver ? reviver.call(this, key, value, context) : value;
    });
  };

  const resultValue = function (key, value) {
    value = exactValue(this, key, value);
    // With its exponent, it is read back as a float, which is all that it is.
    if (typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER)
      return rawJSON(value.toExponential());
    const kind = prototype.toString.call(value).slice(8, -1);
    const isJson = kind === "Undefined" ? !Array.isArray(this)
      : ["Object", "Array", "String", "Number", "Boolean", "Null"].includes(kind);
    if (isJson) return value;
    throw new Failure(`${kind}${place(key)} is not a JSON value`);
  };

  const isoNow = () => new Date().toISOString();
  const isoToday = () => isoNow().slice(0, 10);
  const urlEncode = text => {
    if (text === undefined || text === null) throw new Failure(`urlEncode was given ${text}`);
    const escape = mark => "%" + mark.charCodeAt(0).toString(16).toUpperCase();
    return encodeURIComponent(text).replace(/[!'()*]/g, escape);
  };

  let needsMore = false;
  const leftOut = {get() { needsMore = true; throw new Failure("left out"); }};
  const values = parse(variables);
  for (const [path, text] of parse(gaps)) {
    const key = path.pop();
    const holder = path.reduce((outer, inner) => outer[inner], values);
    defineProperty(holder, key, text === null ? leftOut : {value: exactNumber(text)});
  }
  for (const name of parse(unset)) if (!(name in globalThis)) globalThis[name] = undefined;
  Object.assign(globalThis, {isoNow, isoToday, urlEncode});
  defineProperties(globalThis, getOwnPropertyDescriptors(values));

  try {
    const result = expression();
    if (result === undefined) throw new Failure("the expression gave undefined");
    const json = stringify(result, resultValue);
    return needsMore ? null : json;
  } catch (error) {
    if (needsMore) return null;
    throw error;
  }
}
