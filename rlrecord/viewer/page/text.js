// Numbers and a dataset's text, as people read them.

// Control characters, and those that are invisible or turn the direction of the text around them.
const UNPRINTABLE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff]/g;
const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const COMPACT = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 6 });

/** What stands where there is no value. */
export const NOTHING = "–";

/** @param {string} character One UTF-16 unit. Its escape means the same in Python's strings. */
const escaped = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;

/** The text with its unprintable characters written out, so that it cannot disguise itself or its neighbours. */
export const printable = (/** @type {string} */ text) => text.replace(UNPRINTABLE, escaped);

/**
 * A number rounded for reading, such as `1,250`, `-0.031416` or `2.5e-7`.
 * @param {number | string | null | undefined} value Text is a number that JSON cannot hold, and is shown as it is.
 * @param {number} [digits] How many significant digits to keep. Those before the point are always kept.
 */
export function rounded(value, digits = 5) {
  if (value == null) return NOTHING;
  if (!Number.isFinite(value)) return String(value);
  const size = Math.abs(value);
  const short = Number(value.toPrecision(digits));
  if (size > Number.MAX_SAFE_INTEGER || (size > 0 && size < 1e-4)) return short.toExponential();
  if (size >= 10 ** (digits - 1) || Number.isInteger(value)) return WHOLE.format(value || 0);
  return size >= 1000 ? short.toLocaleString("en-US", { maximumFractionDigits: 20 }) : String(short);
}

/** A number short enough for an axis, such as `200K`. */
export function tickLabel(/** @type {number} */ value) {
  return Math.abs(value) >= 1e5 && Math.abs(value) < 1e15 ? COMPACT.format(value) : rounded(value, 6);
}

/** An id with its middle left out, since ids may differ only at their start or only at their end. */
export const shortId = (/** @type {string} */ id) => (id.length > 12 ? `${id.slice(0, 5)}…${id.slice(-6)}` : id);

/** Such as `1 step` or `2,000 steps`. */
export function counted(/** @type {number} */ count, /** @type {string} */ noun, plural = `${noun}s`) {
  return `${rounded(count)} ${count === 1 ? noun : plural}`;
}
