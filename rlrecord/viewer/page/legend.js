// The legend of the overview's charts: how each series looks, and which of them the reader has hidden.

import { element, fill, SERIES_COLOURS, seriesColour, tinted } from "./dom.js";

const CHART_KEY = "Line and band: mean and 10th to 90th percentile, unfiltered · Dots: the table's rows";
const HINT = "Click to hide or show it. Double-click or Shift-click to see it alone, or all again";

export class Legend {
  node = element("div.legend");
  /** @type {{colour: string, dashes: number[]}[]} For each series. No two are the same. */
  looks = [];
  /** @type {Set<string>} By their labels, since a run that goes on may add series. */
  #hidden = new Set();
  #series = [];
  #buttons = [];

  /** @param {() => void} onChange Called when the reader hides or shows a series. */
  constructor(onChange) {
    this.onChange = onChange;
  }

  /** Takes the `series` and the `chart_notes` of `api/overview`. */
  show(/** @type {any[]} */ series, /** @type {string[]} */ notes) {
    this.#series = series;
    // Where colours run short, the two phases of a policy share one.
    const areFew = series.length <= SERIES_COLOURS;
    this.looks = series.map(({ pair, phase }, index) => lookOf(areFew ? index : pair, phase));
    this.#buttons = (series.length > 1 ? series : []).map(({ label }, index) => {
      const onclick = (event) => this.#toggle(label, event);
      return element("button", { title: HINT, onclick }, sampleLine(this.looks[index]), label);
    });
    fill(this.node, ...this.#buttons, element("span.muted", {}, [CHART_KEY, ...notes].join(" · ")));
    this.#showHidden();
  }

  isShown(/** @type {number} */ index) {
    return this.#series.length === 1 || !this.#hidden.has(this.#series[index].label);
  }

  /** The dot that stands for a series. That of an evaluation is hollow. */
  swatch(/** @type {number} */ index) {
    const selector = this.#series[index].phase === "eval" ? "i.swatch.hollow" : "i.swatch";
    return tinted(element(selector), this.looks[index].colour);
  }

  #toggle(/** @type {string} */ label, /** @type {MouseEvent} */ { shiftKey, detail: clicks }) {
    // The second click of two takes back what the first did.
    if (!shiftKey && !this.#hidden.delete(label)) this.#hidden.add(label);
    if (shiftKey || clicks === 2) {
      const wasAlone = this.#series.every((each) => this.#hidden.has(each.label) === (each.label !== label));
      this.#hidden = new Set(wasAlone ? [] : this.#series.map((each) => each.label).filter((each) => each !== label));
    }
    this.#showHidden();
    this.onChange();
  }

  #showHidden() {
    for (const [index, button] of this.#buttons.entries()) button.ariaPressed = String(this.isShown(index));
  }
}

/** Evaluation has short dashes. Each time that the colours begin again, lines get one more dot between their dashes. */
function lookOf(/** @type {number} */ number, /** @type {string} */ phase) {
  const dots = Array(Math.floor(number / SERIES_COLOURS)).fill([2, 3]).flat();
  const dashes = phase === "eval" ? [5, 4, ...dots] : dots.length ? [14, 3, ...dots] : [];
  return { colour: seriesColour(number), dashes };
}

function sampleLine({ colour, dashes }) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  path.setAttribute("d", "M0 4h28");
  path.setAttribute("stroke-dasharray", dashes.join(" ") || "none");
  svg.append(path);
  return tinted(svg, colour);
}
