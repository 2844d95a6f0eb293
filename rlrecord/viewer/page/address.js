// Which view is shown. It is kept in the URL's hash, as in `#episode=KEY&step=40`, so back and forward work.
//
// In a frame, such as a notebook's, the history is not ours to change, so views change without it.

import { element } from "./dom.js";

const OWNS_HISTORY = window.top === window;
/** Milliseconds. Browsers refuse a page that rewrites its URL many times a second. */
const REWRITE_DELAY = 250;

/** @type {URLSearchParams | null} A change that the URL does not have yet. */
let unwritten = null;
let showView = (/** @type {URLSearchParams} */ _address) => {};
let mayRewrite = OWNS_HISTORY;

/** Calls `show` with the address, now and whenever it leads to another view. `start` stands in for an empty hash. */
export function followAddress(/** @type {typeof showView} */ show, start = "") {
  showView = show;
  const read = () => {
    unwritten = null;
    showView(new URLSearchParams((location.hash || start).replace(/^#/, "")));
  };
  addEventListener("popstate", read);
  read();
}

/** Goes to another view, from which the back button returns. */
export function go(/** @type {URLSearchParams} */ address) {
  if (OWNS_HISTORY) {
    rewrite();
    history.pushState(null, "", hashOf(address));
  }
  showView(address);
}

/** Notes a change within the view, such as its step, without adding to the history. */
export function amend(/** @type {URLSearchParams} */ address) {
  unwritten = address;
  if (!mayRewrite) return;
  rewrite();
  mayRewrite = false;
  setTimeout(() => {
    mayRewrite = true;
    if (unwritten) amend(unwritten);
  }, REWRITE_DELAY);
}

/** A link to a view. With a modifier key it is the browser's to open, as in a new tab. */
export function link(/** @type {string} */ selector, /** @type {URLSearchParams} */ address, ...children) {
  const onclick = (/** @type {MouseEvent} */ event) => {
    event.stopPropagation();
    if (OWNS_HISTORY && (event.ctrlKey || event.metaKey || event.shiftKey)) return;
    event.preventDefault();
    go(address);
  };
  return element(selector, { href: hashOf(address), onclick }, ...children);
}

/** @typedef {{key: string, lane: number}} Choice An episode, and which of its agents to show. */

/** The address of one episode, or of two side by side. */
export function episodeAddress(/** @type {Choice[]} */ choices) {
  const address = new URLSearchParams(choices.map(({ key }) => ["episode", key]));
  if (choices.some(({ lane }) => lane)) for (const { lane } of choices) address.append("agent", lane);
  return address;
}

/** @returns {Choice[]} What `episodeAddress` was given. */
export function readChoices(/** @type {URLSearchParams} */ address) {
  const lanes = address.getAll("agent");
  return address.getAll("episode").slice(0, 2).map((key, index) => ({ key, lane: Number(lanes[index] ?? 0) }));
}

// An empty hash would mean the first view, which in a shared page need not be the overview.
const hashOf = (/** @type {URLSearchParams} */ address) => `#${String(address) || "overview"}`;

function rewrite() {
  if (unwritten) history.replaceState(null, "", hashOf(unwritten));
  unwritten = null;
}
