// The overview: charts of return and length above the table of episodes. It holds what the reader has selected.

import { amend, episodeAddress, link } from "./address.js";
import { copyButton } from "./copy.js";
import { element, fill, icon, message, notices, number } from "./dom.js";
import { Legend } from "./legend.js";
import { ProgressChart } from "./progress.js";
import { filterCode } from "./python.js";
import { notableRows, parseFilter, rowsMeeting, sortedRows } from "./selection.js";
import { loadOverview } from "./source.js";
import { Table } from "./table.js";
import { counted, rounded } from "./text.js";

/** In the address, a filter's name is this and its column's. */
const FILTER_PREFIX = "where.";

export class Overview {
  node = element("div.overview", {}, element("p.loading", {}, "Loading…"));
  /** The newest `api/overview`. */
  answer = null;
  /** @type {Map<string, import("./selection.js").Column>} */
  columns = new Map();
  /** @type {Map<string, string>} What was typed or chosen, by the column's name. */
  filters = new Map();
  /** @type {{name: string, descending: boolean} | null} */
  sort = null;
  legend = new Legend(() => this.#showSelection(this.#table.place));
  /** @type {import("./address.js").Choice | null} The episode that waits for a second one to stand beside it. */
  #pinned = null;
  /** @type {number[]} All rows, in the order of the sort. */
  #order = [];
  #isOpen = false;
  #isLoading = false;
  /** Of the data that was asked for last. */
  #version = null;
  /** The scrolling of the table when the overview was left. */
  #place;
  #notices = element("div.notices");
  #chartRow = element("div.charts");
  #toolbar = element("header.toolbar");
  #prompts = element("div.prompts");
  #charts = [new ProgressChart(this), new ProgressChart(this)];
  #table = new Table(this);
  #tableCard = element("section.card.episodes", {}, this.#toolbar, this.#prompts, this.#table.node);

  /** @param {(answer: any) => void} onAnswer */
  constructor(onAnswer) {
    this.onAnswer = onAnswer;
  }

  async open(/** @type {URLSearchParams} */ address) {
    this.#isOpen = true;
    const filters = [...address].filter(([name]) => name.startsWith(FILTER_PREFIX));
    this.filters = new Map(filters.map(([name, text]) => [name.slice(FILTER_PREFIX.length), text]));
    this.sort = address.has("sort") ? { name: address.get("sort"), descending: address.has("descending") } : null;
    const lane = Number(address.get("agent"));
    this.#pinned = address.has("beside") ? { key: address.get("beside"), lane } : null;
    if (this.answer) this.#showAnswer(this.#place);
    else await this.refresh();
  }

  close() {
    this.#isOpen = false;
    this.#place = this.#table.place;
  }

  async catchUp(/** @type {string} */ version) {
    if (version === this.#version) return;
    this.#version = version; // So a failure is tried again only when the data has changed.
    await this.refresh();
  }

  async refresh() {
    if (this.#isLoading) return;
    this.#isLoading = true;
    try {
      this.answer = await loadOverview();
    } catch (error) {
      return fill(this.node, message("error", error.message));
    } finally {
      this.#isLoading = false;
    }
    this.#version = this.answer.version;
    this.columns = new Map(this.answer.table?.columns.map((column) => [column.name, column]));
    this.onAnswer(this.answer);
    if (this.#isOpen) this.#showAnswer(this.#table.place);
  }

  /** The address of the overview with its filters and its sort, and with this episode waiting for a second. */
  address(/** @type {import("./address.js").Choice | null} */ pinned = null) {
    const address = new URLSearchParams([...this.filters].map(([name, text]) => [FILTER_PREFIX + name, text]));
    if (this.sort) address.set("sort", this.sort.name);
    if (this.sort?.descending) address.set("descending", "");
    if (pinned) address.set("beside", pinned.key);
    if (pinned?.lane) address.set("agent", pinned.lane);
    return address;
  }

  /** Where a click on a row leads: to its episode, beside the pinned one if there is one. */
  addressOf(/** @type {number} */ row) {
    return episodeAddress([this.#pinned, this.#choiceOf(row)].filter((choice) => choice));
  }

  isPinned(/** @type {number} */ row) {
    const { key, lane } = this.#choiceOf(row);
    return key === this.#pinned?.key && lane === this.#pinned.lane;
  }

  pin(/** @type {number | null} */ row) {
    this.#pinned = row === null ? null : this.#choiceOf(row);
    this.#showChange(this.#table.place);
  }

  filterBy(/** @type {string} */ name, /** @type {string | null} */ text) {
    if (text === null) this.filters.delete(name);
    else this.filters.set(name, text);
    this.#showChange();
  }

  /** Sorts by a column, with the greatest number first, or turns its order round. */
  sortBy(/** @type {string} */ name) {
    const descending = this.sort?.name === name ? !this.sort.descending : this.columns.get(name).kind === "number";
    this.sort = { name, descending };
    this.#sortRows();
    this.#showChange();
  }

  #choiceOf(/** @type {number} */ row) {
    return { key: this.answer.table.episode[row], lane: this.answer.table.lane[row] };
  }

  #sortRows() {
    const rows = [...Array(this.answer.table.rows).keys()];
    const column = this.columns.get(this.sort?.name);
    this.#order = column ? sortedRows(rows, column, this.sort.descending) : rows;
  }

  #showAnswer(place) {
    const { message: nothingToShow, notes, panels, series, chart_notes: chartNotes } = this.answer;
    fill(this.#notices, ...notices(notes));
    if (nothingToShow) return fill(this.node, this.#notices, element("p.loading", { role: "status" }, nothingToShow));
    this.legend.show(series, chartNotes);
    this.legend.node.hidden = !panels.length;
    fill(this.#chartRow, ...panels.map((_, index) => this.#charts[index].node));
    // Putting the table in again would take the focus from it.
    if (!this.#tableCard.parentNode) fill(this.node, this.#notices, this.#chartRow, this.legend.node, this.#tableCard);
    this.#sortRows();
    this.#showSelection(place);
  }

  #showChange(place) {
    amend(this.address(this.#pinned));
    this.#showSelection(place);
  }

  #showSelection(place) {
    const [conditions, invalid] = [[], new Set()];
    for (const [name, text] of this.filters) {
      const parsed = this.columns.has(name) ? parseFilter(this.columns.get(name), text) : null;
      if (parsed) conditions.push(...parsed);
      else invalid.add(name);
    }
    const rows = rowsMeeting(this.#order, conditions);
    this.#showToolbar(rows, conditions, invalid);
    this.#table.show(this.answer.table, rows, invalid, place);
    this.answer.panels.forEach((panel, index) => this.#charts[index].show(panel, rows));
  }

  #showToolbar(/** @type {number[]} */ rows, conditions, /** @type {Set<string>} */ invalid) {
    const { table, code, excerpt } = this.answer;
    const hasAgents = table.lane.some((lane) => lane > 0);
    const total = (excerpt ?? table).rows;
    const all = hasAgents ? counted(total, "trajectory", "trajectories") : counted(total, "episode");
    const count = element("h2.count", {}, rows.length < total ? `${rounded(rows.length)} of ${all}` : all);
    const onclick = () => {
      this.filters.clear();
      this.#showChange();
    };
    const clear = this.filters.size > 0 && element("button", { onclick }, icon("close"), "Clear filters");
    const unread = [...invalid].map((name) => `${name} “${this.filters.get(name)}”`).join(", ");
    const complaint = unread && element("span.invalid", { role: "status" }, `Not understood or applied: ${unread}`);
    // Of an excerpt, only the ranks among all episodes are known, and not those among all that meet a filter.
    const ranks = !excerpt ? notableRows(rows, this.columns) : conditions.length ? [] : excerpt.ranks;
    const shortcuts = ranks.map(([name, row]) => {
      return link("a.button", this.addressOf(row), name, number(this.columns.get("return").values[row], 4));
    });
    const copy = code && copyButton("Copy filter", () => filterCode(code, conditions));
    if (copy) copy.disabled = invalid.size > 0;
    fill(this.#toolbar, count, clear, complaint, element("nav.shortcuts", {}, ...shortcuts), copy);
    const cancel = element("button", { onclick: () => this.pin(null) }, "Cancel");
    const prompt = [icon("compare"), "Now choose the episode to compare it with.", cancel];
    fill(this.#prompts, this.#pinned && element("p.prompt", { role: "status" }, ...prompt));
  }
}
