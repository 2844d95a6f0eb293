// The table's conditions as Python that selects the same trajectories.

/** @typedef {import("./selection.js").Condition} Condition */

/**
 * @param {string} opening The code that sets `data`.
 * @param {Condition[]} conditions
 * @returns {string} Code that sets `selected`.
 */
export function filterCode(opening, conditions) {
  const named = conditions.flatMap(filterArguments);
  const names = named.map(([name]) => name);
  if (names.every((name) => name) && new Set(names).size === names.length) {
    return `${opening.trimEnd()}\nselected = data.filter(${named.map((pair) => pair.join("=")).join(", ")})\n`;
  }
  const mask = conditions.map(maskTerm).join(" & ");
  return `${opening.trimEnd()}\nsummary = data.summary()\nselected = data.filter(trajectories=summary[${mask}])\n`;
}

/** The arguments of `filter` that say a condition, as pairs of name and code. A name is missing where it has none. */
function filterArguments(/** @type {Condition} */ { column, operator, operand }) {
  if (operator === "among") {
    const literals = operand.map((index) => column.choices[index].literal);
    const name = literals.every((literal) => literal) && column.argument;
    return [[name, literals.length === 1 ? literals[0] : `[${literals.join(", ")}]`]];
  }
  const [lower, upper] = column.arguments ?? [];
  const names = { ">=": [lower], "<=": [upper], "==": [lower, upper] }[operator] ?? [null];
  return names.map((name) => [name, String(operand)]);
}

/** The condition as a pandas mask over `summary`. */
function maskTerm(/** @type {Condition} */ { column, operator, operand }) {
  if (operator === "among") return `(${operand.map((index) => column.choices[index].code).join(" | ")})`;
  if (operator === "contains") return `${column.code}.str.contains(${JSON.stringify(operand)}, regex=False, na=False)`;
  return `(${column.code} ${operator} ${column.kind === "text" ? JSON.stringify(operand) : operand})`;
}
