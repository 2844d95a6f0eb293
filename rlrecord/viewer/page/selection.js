// Which rows of the table meet the reader's conditions, and in what order they stand.

import { rounded } from "./text.js";

/**
 * @typedef {object} Column A column of `api/overview`.
 * @property {string} name
 * @property {"number" | "text" | "choice"} kind
 * @property {any[]} values
 * @property {{text: string, code: string, literal: string | null}[]} [choices]
 *
 * @typedef {object} Condition One comparison of a column.
 * @property {Column} column
 * @property {"<" | "<=" | "==" | ">=" | ">" | "contains" | "among"} operator
 * @property {any} operand A number, a text, or for `"among"` indices into the column's choices.
 */

const TESTS = {
  "<": (value, operand) => value < operand,
  "<=": (value, operand) => value <= operand,
  "==": (value, operand) => value >= operand && value <= operand, // Unlike ===, this lets a BigInt equal a number.
  ">=": (value, operand) => value >= operand,
  ">": (value, operand) => value > operand,
  contains: (value, operand) => value.includes(operand),
  among: (value, operand) => operand.includes(value),
};
const NATURAL = new Intl.Collator("en", { numeric: true });
const NUMBER = String.raw`[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?`;
const RANGE = new RegExp(String.raw`^\s*(${NUMBER})\s*\.\.\s*(${NUMBER})\s*$`, "i");
const COMPARISON = new RegExp(String.raw`\s*(<=|>=|==?|<|>)?\s*(${NUMBER})(?:\s+|$)`, "giy");

/** A number of an answer, or typed text, as something to compare. An int beyond 2**53 stays exact. */
function comparable(/** @type {number | string | null} */ value) {
  if (typeof value !== "string") return value;
  return /^[-+]?\d{16,}$/.test(value) ? BigInt(value) : Number(value);
}

/**
 * The conditions that the text of a column's filter stands for.
 * @param {Column} column
 * @param {string} text
 * @returns {Condition[] | null} Null if it makes no sense for the column.
 */
export function parseFilter(column, text) {
  if (column.kind === "choice") {
    const indices = [...column.choices.keys()].filter((index) => column.choices[index].text === text);
    return indices.length ? [{ column, operator: "among", operand: indices }] : null;
  }
  if (column.kind === "text") {
    const isExact = text.startsWith("=");
    return [{ column, operator: isExact ? "==" : "contains", operand: isExact ? text.slice(1) : text }];
  }
  const comparisons = text.replace(RANGE, ">=$1 <=$2");
  if (comparisons.replace(COMPARISON, "").trim()) return null;
  const conditions = [...comparisons.matchAll(COMPARISON)].map(([, operator = "=", digits]) => {
    return { column, operator: operator === "=" ? "==" : operator, operand: comparable(digits) };
  });
  return conditions.some(({ operand }) => Math.abs(Number(operand)) === Infinity) ? null : conditions.flatMap(asShown);
}

/**
 * A comparison for which the values that are shown as its number count as that number, as 0.69999999 does for 0.7.
 * Its bounds move to those values, so that code with the same bounds selects the same rows.
 * @returns {Condition[]}
 */
function asShown(/** @type {Condition} */ condition) {
  const { column, operator, operand } = condition;
  const shown = typeof operand === "number" && rounded(operand);
  if (!shown || Number(shown.replaceAll(",", "")) !== operand) return [condition];
  let [low, high] = [operand, operand];
  for (const value of column.values) {
    const isNear = typeof value === "number" && Math.abs(value - operand) <= Math.abs(operand) / 1000;
    if (!isNear || (low <= value && value <= high) || rounded(value) !== shown) continue;
    [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  const bound = (operator) => ({ column, operator, operand: ["<", ">="].includes(operator) ? low : high });
  return operator === "==" && low < high ? [bound(">="), bound("<=")] : [bound(operator)];
}

/** Those of the rows that meet every condition, in their order. */
export function rowsMeeting(/** @type {number[]} */ rows, /** @type {Condition[]} */ conditions) {
  for (const { column, operator, operand } of conditions) {
    const [{ values, kind }, test] = [column, TESTS[operator]];
    rows = rows.filter((row) => {
      return values[row] !== null && test(kind === "number" ? comparable(values[row]) : values[row], operand);
    });
  }
  return rows;
}

/** The rows in the order of a column. Those without a value come last either way, and ties keep their order. */
export function sortedRows(/** @type {number[]} */ rows, /** @type {Column} */ column, descending = false) {
  const keys = sortKeys(column);
  const hasValue = (/** @type {number} */ row) => keys[row] !== null && !Number.isNaN(keys[row]);
  const sign = descending ? -1 : 1;
  const sorted = rows.filter(hasValue).sort((a, b) => (keys[a] < keys[b] ? -sign : keys[a] > keys[b] ? sign : 0));
  return sorted.concat(rows.filter((row) => !hasValue(row)));
}

function sortKeys(/** @type {Column} */ { kind, values, choices }) {
  if (kind === "number") return values.map(comparable);
  const texts = kind === "text" ? values : choices.map(({ text }) => text);
  const areInts = texts.every((text) => text === null || /^-?\d+$/.test(text));
  if (kind === "text") return areInts ? texts.map(comparable) : texts;
  const places = new Map([...texts].sort(NATURAL.compare).map((text, place) => [text, place]));
  const keys = texts.map((text) => (areInts ? comparable(text) : places.get(text)));
  return values.map((index) => (index === null ? null : keys[index]));
}

/**
 * The rows with the best, the median and the worst return. Only complete ones count, if there are any.
 * @param {number[]} rows
 * @param {Map<string, Column>} columns
 * @returns {[string, number][]} Each name with its row, or nothing if no row has a return.
 */
export function notableRows(rows, columns) {
  const [returns, complete] = [columns.get("return"), columns.get("complete")];
  if (!returns) return [];
  const returnOf = (/** @type {number} */ row) => Number(returns.values[row] ?? NaN);
  const scored = rows.filter((row) => !Number.isNaN(returnOf(row)));
  const whole = scored.filter((row) => complete?.choices[complete.values[row]]?.text === "yes");
  const candidates = whole.length ? whole : scored;
  if (!candidates.length) return [];
  const ranked = Float64Array.from(candidates, returnOf).sort();
  const places = { Best: ranked.length - 1, Median: (ranked.length - 1) >> 1, Worst: 0 };
  const rowAt = (/** @type {number} */ place) => candidates.find((row) => returnOf(row) === ranked[place]);
  return Object.entries(places).map(([name, place]) => [name, rowAt(place)]);
}
