// Makes elements. All text reaches the document through here, as text nodes: nothing is ever parsed as markup.

import { printable, rounded } from "./text.js";

/** @typedef {Node | string | false | null | undefined} Child A child that is false or missing is left out. */

/**
 * A new element, as in `element("button.quiet", { title: "Play", onclick: play }, "Go")`.
 * @param {string} selector A tag, with its classes after dots.
 * @param {Record<string, any>} [attributes] Functions are listeners, and null leaves an attribute out.
 * @param {...Child} children
 * @returns {any}
 */
export function element(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name.slice("on".length), value);
    else if (value != null) node.setAttribute(name, name === "value" ? value : printable(String(value)));
  }
  return fill(node, ...children);
}

/** Replaces what the node holds, and returns it. */
export function fill(/** @type {Element} */ node, /** @type {Child[]} */ ...children) {
  const present = children.filter((child) => child);
  const contents = present.map((child) => (typeof child === "string" ? printable(child) : child));
  const [text, isText] = [node.firstChild, contents.length === 1 && typeof contents[0] === "string"];
  // A player rewrites its texts at every step, and the browser lays a changed text out faster than a new one.
  if (isText && text instanceof Text && !text.nextSibling) text.data = contents[0];
  else node.replaceChildren(...contents);
  return node;
}

/** A rounded number, which shows all its digits under the pointer. */
export function number(/** @type {number | string | null | undefined} */ value, digits = 5) {
  return setNumber(element("data"), value, digits);
}

/** Changes what `number` made, and returns it. */
export function setNumber(/** @type {HTMLDataElement} */ node, value, digits = 5) {
  node.value = node.title = value ?? "";
  return fill(node, rounded(value, digits));
}

/** Gives the node a colour of theme.css as the variable `--colour`, and returns it. */
export function tinted(/** @type {HTMLElement} */ node, /** @type {string} */ colour) {
  node.style.setProperty("--colour", `var(--${colour})`);
  return node;
}

/** How many colours theme.css has for series. */
export const SERIES_COLOURS = 8;

/** The name of a series' colour in theme.css. */
export const seriesColour = (/** @type {number} */ index) => `series-${index % SERIES_COLOURS}`;

/** The dot that stands for a series in a legend. */
export const swatch = (/** @type {number} */ index) => tinted(element("i.swatch"), seriesColour(index));

/** A plain message: an `"error"`, or a `"notice"` of something that the reader should know. */
export function message(/** @type {"error" | "notice"} */ kind, /** @type {string} */ text) {
  return element(`p.message.${kind}`, { role: kind === "error" ? "alert" : "status" }, icon("notice"), text);
}

/** The `notes` of an answer about a whole view. */
export const notices = (/** @type {string[]} */ notes) => notes.map((text) => message("notice", text));

/** The `notes` of an answer about one panel, to stand below it. */
export function footnote(/** @type {string[]} */ notes) {
  return notes.length > 0 && element("p.footnote", {}, notes.join(" "));
}

/** A line of names, each with its value. */
export function facts(/** @type {[string, Child][]} */ pairs) {
  const entries = pairs.map(([name, value]) => {
    return element("span", {}, `${name} `, element("b", { title: typeof value === "string" ? value : null }, value));
  });
  return element("div.facts", {}, ...entries);
}

/** A titled part of a card. */
export function section(/** @type {string} */ name, /** @type {string} */ title, ...children) {
  return element(`section.${name}`, {}, element("h3", {}, title), ...children);
}

/** Outlines on a grid of 16 by 16. */
export const ICONS = {
  play: "M5 3l8 5-8 5z",
  pause: "M4.5 3.5h1.5v9H4.5zM10 3.5h1.5v9H10z",
  previous: "M10 3.5L5.5 8l4.5 4.5",
  next: "M6 3.5L10.5 8 6 12.5",
  plus: "M8 3.5v9M3.5 8h9",
  minus: "M3.5 8h9",
  close: "M4 4l8 8M12 4l-8 8",
  copy: "M5.5 5.5h8v8h-8zM10.5 3V2.5h-8v8H3",
  compare: "M2 3h12v10H2zM8 3v10",
  chart: "M1.5 11.5l4-6 4 5 5-7",
  notice: "M8 1.5a6.5 6.5 0 100 13 6.5 6.5 0 000-13zM8 5v3.5M8 11v.01",
  terminated: "M4.5 4.5h7v7h-7z",
  truncated: "M7 3.5l-3 9M12 3.5l-3 9",
  unfinished: "M3 8h.5M7.75 8h.5M12.5 8h.5",
};

/** A small picture, which screen readers skip. */
export function icon(/** @type {keyof ICONS} */ name) {
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", "0 0 16 16");
  svg.setAttribute("aria-hidden", "true");
  svg.classList.add("icon", `icon-${name}`);
  path.setAttribute("d", ICONS[name]);
  svg.append(path);
  return svg;
}

/** A button that shows only an icon. */
export function iconButton(/** @type {keyof ICONS} */ name, /** @type {string} */ label, onclick) {
  return element("button.plain", { title: label, "aria-label": label, onclick }, icon(name));
}

/** How an episode or a trajectory ended, told by its word, its icon and its outline as well as by its colour. */
export function endingBadge(/** @type {"terminated" | "truncated" | "unfinished"} */ ending) {
  return element(`span.ending.${ending}`, {}, icon(ending), ending);
}
