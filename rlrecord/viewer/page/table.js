// The table of episodes: a header that sorts and filters, over rows that open their episode.

import { go, link } from "./address.js";
import { element, endingBadge, fill, iconButton, number } from "./dom.js";
import { Scroller } from "./scroller.js";
import { NOTHING, shortId } from "./text.js";

/** @typedef {import("./selection.js").Column} Column */

/** These columns come first, so that a narrow window shows them. */
const LEADING = ["eps_id", "agent_id", "return", "length", "end", "iteration"];
const HINTS = {
  number: ["any", "Such as 10, >= 10, 5..20, or > 0 < 1"],
  text: ["search", "Text that it contains, or after = the whole text"],
};

export class Table {
  #head = element("div.head", { role: "rowgroup" });
  #scroller = new Scroller(this.#head, (index) => this.#row(index));
  /** What the header was made from. It is kept while that stays the same, for it may be being typed in. */
  #headSignature = "";
  /** @type {Map<string, {heading: HTMLElement, filter: HTMLInputElement}>} By the column's name. */
  #controls = new Map();
  /** @type {Column[]} */
  #columns = [];
  /** @type {number[]} The rows of the answer, in the order shown. */
  #rows = [];
  #table = null;

  /** @param {import("./overview.js").Overview} overview */
  constructor(overview) {
    this.overview = overview;
    this.node = this.#scroller.node;
    this.node.role = "table";
    this.node.ariaLabel = "Episodes";
  }

  /** Where the table is scrolled to: the trajectory at its top edge, and how many rows are above that edge. */
  get place() {
    const { rowsAbove } = this.#scroller;
    const row = this.#rows[Math.floor(rowsAbove)];
    return { rowsAbove, episode: this.#table?.episode[row], lane: this.#table?.lane[row] };
  }

  /**
   * @param {any} table The `table` of `api/overview`.
   * @param {number[]} rows
   * @param {Set<string>} invalid The columns whose filter makes no sense.
   * @param {Table["place"]} [place] Where to scroll to. Unless that is the top, new rows do not move its trajectory.
   */
  show(table, rows, invalid, place) {
    const { filters, sort } = this.overview;
    const tellsApart = (/** @type {Column} */ { kind, name, values }) => {
      return kind !== "choice" || name === "end" || name.includes(".") || values.some((value) => value !== values[0]);
    };
    const rank = (/** @type {Column} */ { name }) => (LEADING.includes(name) ? LEADING.indexOf(name) : LEADING.length);
    this.#columns = table.columns.filter((column) => tellsApart(column) || filters.has(column.name));
    this.#columns.sort((a, b) => rank(a) - rank(b));
    [this.#table, this.#rows] = [table, rows];
    this.#makeHead();
    for (const [name, { heading, filter }] of this.#controls) {
      heading.ariaSort = sort?.name !== name ? null : sort.descending ? "descending" : "ascending";
      filter.ariaInvalid = String(invalid.has(name));
      filter.classList.toggle("active", filters.has(name));
      if (filter.tagName === "SELECT") filter.value = filters.has(name) ? `=${filters.get(name)}` : "";
      else if (filter.value !== (filters.get(name) ?? "")) filter.value = filters.get(name) ?? "";
    }
    this.node.ariaRowCount = rows.length + 2;
    let rowsAbove = place?.rowsAbove ?? 0;
    if (rowsAbove > 0) {
      const index = rows.findIndex((row) => table.episode[row] === place.episode && table.lane[row] === place.lane);
      if (index >= 0) rowsAbove = index + (rowsAbove % 1);
    }
    this.#scroller.reset(rows.length, rowsAbove);
  }

  #makeHead() {
    const signature = JSON.stringify(this.#columns.map(({ name, kind, choices }) => [name, kind, choices]));
    if (signature === this.#headSignature) return;
    this.#headSignature = signature;
    const focused = [...this.#controls].find(([, { filter }]) => filter === document.activeElement)?.[0];
    this.#controls = new Map(this.#columns.map((column) => [column.name, this.#columnControls(column)]));
    const controls = [...this.#controls.values()];
    const corner = element("div", { role: "columnheader", "aria-label": "Compare" });
    const filters = this.#columns.map(({ kind }, at) => element(`div.${kind}`, { role: "cell" }, controls[at].filter));
    fill(
      this.#head,
      element("div.row", { role: "row" }, corner, ...controls.map(({ heading }) => heading)),
      element("div.row.filters", { role: "row" }, element("div", { role: "cell" }), ...filters),
    );
    this.#controls.get(focused)?.filter.focus({ preventScroll: true });
    const widths = this.#columns.map(widthOf);
    this.node.style.setProperty("--columns", `36px ${widths.map((width) => `minmax(0, ${width}fr)`).join(" ")}`);
    this.node.style.setProperty("--width", `${widths.reduce((sum, width) => sum + width, 36)}px`);
  }

  #columnControls(/** @type {Column} */ { name, kind, choices }) {
    const { overview } = this;
    const [, prefix, key] = name.match(/^([^.]*\.)?(.*)$/s);
    const label = element("span", {}, prefix && element("span.muted", {}, prefix), key);
    const sorter = element("button", { title: name, onclick: () => overview.sortBy(name) }, label);
    const heading = element(`div.${kind}`, { role: "columnheader" }, sorter);
    const attributes = { "aria-label": `Filter by ${name}` };
    let filter;
    if (kind === "choice") {
      // The = tells a choice whose text is empty from no choice.
      const options = choices.map(({ text }) => element("option", { value: `=${text}` }, text));
      attributes.onchange = () => overview.filterBy(name, filter.value ? filter.value.slice(1) : null);
      filter = element("select", attributes, element("option", { value: "" }, "all"), ...options);
    } else {
      [attributes.placeholder, attributes.title] = HINTS[kind];
      attributes.oninput = () => overview.filterBy(name, filter.value || null);
      filter = element(`input.${kind}`, { ...attributes, type: "search", spellcheck: false });
    }
    return { heading, filter };
  }

  #row(/** @type {number} */ index) {
    const [{ overview }, row] = [this, this.#rows[index]];
    const address = overview.addressOf(row);
    const cells = this.#columns.map((column) => element(`div.${column.kind}`, { role: "cell" }, cell(column, row)));
    const series = this.#table.series[row];
    const mark = series === null ? element("i.swatch") : overview.legend.swatch(series);
    fill(cells[0], link("a", address, mark, ...cells[0].childNodes));
    const isPinned = overview.isPinned(row);
    const pin = iconButton("compare", "Compare with another episode", (event) => {
      event.stopPropagation();
      overview.pin(isPinned ? null : row);
    });
    pin.ariaPressed = String(isPinned);
    const onclick = () => getSelection().isCollapsed && go(address);
    const attributes = { role: "row", "aria-rowindex": index + 3, onclick };
    return element("div.row.episode", attributes, element("div", { role: "cell" }, pin), ...cells);
  }
}

function cell(/** @type {Column} */ { name, kind, values, choices }, /** @type {number} */ row) {
  if (values[row] === null) return element("span.muted", {}, NOTHING);
  if (kind === "number") return number(values[row]);
  const text = kind === "choice" ? choices[values[row]].text : values[row];
  if (name === "end") return endingBadge(text);
  return element("span", { title: text }, name === "eps_id" ? shortId(text) : text);
}

/** The least width of a column in pixels, judged by its name and some of its values. */
function widthOf(/** @type {Column} */ { name, kind, values, choices }) {
  const texts = { number: [], text: values.slice(0, 100), choice: choices?.map(({ text }) => text) }[kind];
  const longestText = texts.reduce((longest, text) => Math.max(longest, text?.length ?? 0), 0);
  const characters = Math.max(6, Math.min(name.length, 30), Math.min(longestText, name === "eps_id" ? 10 : 20));
  return (kind === "number" ? 40 : 64) + 7 * characters;
}
