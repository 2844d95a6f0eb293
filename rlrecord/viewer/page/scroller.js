// A list of any length, of which only the rows in view are elements.

import { element } from "./dom.js";

/** In pixels, as in overview.css. */
const ROW_HEIGHT = 32;
/** Browsers cut off taller elements. Past this height, a pixel of scrolling moves the rows by more than one. */
const MOST_PIXELS = 8_000_000;
/** Rows beyond each edge, so that the Tab key always finds a next one. */
const SPARE_ROWS = 6;

export class Scroller {
  #count = 0;
  /** The index of the first row that is an element. */
  #first = 0;
  #rows = element("div", { role: "rowgroup" });
  #space = element("div.row-space", {}, this.#rows);

  /**
   * @param {HTMLElement} head Stays in view above the rows.
   * @param {(index: number) => HTMLElement} makeRow
   */
  constructor(head, makeRow) {
    Object.assign(this, { head, makeRow });
    this.node = element("div.scroller", { onscroll: () => this.#render() }, head, this.#space);
    new ResizeObserver(() => this.#render()).observe(this.node);
  }

  /** How many rows have been scrolled past, with the fraction of the next. */
  get rowsAbove() {
    return (this.node.scrollTop * this.#stretch()) / ROW_HEIGHT;
  }

  /** Makes all the rows anew. The focus stays on the link at the same place. */
  reset(/** @type {number} */ count, rowsAbove = 0) {
    const focused = [...this.#rows.children].findIndex((row) => row.contains(document.activeElement));
    this.#count = count;
    this.#space.style.height = `${Math.min(count * ROW_HEIGHT, MOST_PIXELS)}px`;
    this.#rows.replaceChildren();
    this.node.scrollTop = (rowsAbove * ROW_HEIGHT) / this.#stretch();
    this.#render();
    this.#rows.children[focused]?.querySelector("a").focus({ preventScroll: true });
  }

  #stretch() {
    const inView = this.node.clientHeight - this.head.offsetHeight;
    return Math.max(1, (this.#count * ROW_HEIGHT - inView) / (MOST_PIXELS - inView));
  }

  #render() {
    const [rows, { rowsAbove }] = [this.#rows, this];
    const first = Math.max(0, Math.floor(rowsAbove) - SPARE_ROWS);
    const end = Math.min(this.#count, Math.ceil(rowsAbove + this.node.clientHeight / ROW_HEIGHT) + SPARE_ROWS);
    // Rows that stay in view keep their elements, and so their focus.
    for (const [offset, row] of [...rows.children].entries()) {
      if (this.#first + offset < first || this.#first + offset >= end) row.remove();
    }
    const firstKept = rows.childElementCount ? Math.max(first, this.#first) : first;
    for (let index = firstKept - 1; index >= first; index--) rows.prepend(this.makeRow(index));
    for (let index = first + rows.childElementCount; index < end; index++) rows.append(this.makeRow(index));
    this.#first = first;
    rows.style.translate = `0 ${Math.round(this.node.scrollTop + (first - rowsAbove) * ROW_HEIGHT)}px`;
  }
}
