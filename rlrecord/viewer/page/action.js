// A step's action, against all that the policy might have done.

import { chartCanvas, extent, Scale } from "./canvas.js";
import { colourOf, componentName, loadBlock } from "./components.js";
import { element, fill, footnote, number, section, tinted } from "./dom.js";
import { NOTHING, rounded, tickLabel } from "./text.js";

/** More choices than this are drawn as a histogram, in place of a list. */
const MOST_LISTED = 24;

/**
 * @typedef {object} Display Draws a component's distribution.
 * @property {HTMLElement} node
 * @property {(step: any) => void} show Takes the step's item of each list of the block, or null without an action.
 */

/**
 * @param {import("./player.js").Player} player
 * @param {import("./episode.js").Lane} lane
 * @returns {import("./player.js").Panel | null}
 */
export function actionPanel(player, lane) {
  if (!lane.actions.length && !lane.action_notes.length) return null;
  const colour = colourOf(player, lane, "action");
  const parts = lane.actions.map((action) => {
    const [name, taken] = [componentName(player, lane, "action", action), element("div.taken")];
    const display = displayFor(action, colour);
    const node = element("div.action-part", {}, element("header", {}, name.node, taken), display?.node);
    return { action, name, taken, display, node };
  });
  const list = tinted(element("div.action-parts", {}, ...parts.map((part) => part.node)), colour);

  async function load(/** @type {number} */ tick, /** @type {number[]} */ ahead) {
    const { block, index, hasEnded } = await loadBlock(lane, "steps", tick, ahead);
    const itemsOf = (lists) => Object.fromEntries(Object.entries(lists).map(([name, all]) => [name, all?.[index]]));
    return () => {
      const { plotted } = player;
      for (const [at, { action, name, taken, display }] of parts.entries()) {
        const step = block && !hasEnded ? itemsOf(block.actions[at]) : null;
        fill(taken, ...(step ? describe(action, step) : [element("span.muted", {}, NOTHING)]));
        name.show(plotted);
        display?.show(step);
      }
    };
  }
  return { node: section("action", "Action", list, footnote(lane.action_notes)), load };
}

function describe({ kind, choices, distribution }, { values: value, chosen, probs, mean, std }) {
  const shown = kind === "number" ? number(value) : (choices?.[chosen] ?? String(value ?? NOTHING));
  const taken = element("b.value", {}, shown);
  if (distribution === "categorical") return [element("span.muted", {}, "p = ", number(probs[chosen], 3)), taken];
  if (!distribution) return [taken];
  return [element("span.muted", { title: "mean ± std" }, number(mean, 2), " ± ", number(std, 2)), taken];
}

/** @returns {Display | null} */
function displayFor(action, /** @type {string} */ colour) {
  if (action.distribution === "categorical") {
    return action.choices.length > MOST_LISTED ? drawn(action, colour, drawHistogram) : probabilityList(action.choices);
  }
  const isBounded = action.kind === "number" && action.low !== null && action.high !== null;
  return action.distribution || isBounded ? drawn(action, colour, drawDensity) : null;
}

/** @returns {Display} */
function probabilityList(/** @type {string[]} */ choices) {
  const rows = choices.map((text) => {
    const [bar, share] = [element("i"), element("data")];
    const label = element("span", { title: text }, text);
    return { bar, share, node: element("li", {}, label, element("span.bar", {}, bar), share) };
  });
  const show = (step) => {
    for (const [choice, { bar, share, node }] of rows.entries()) {
      const probability = step?.probs[choice];
      bar.style.width = `${100 * probability || 0}%`;
      share.value = share.title = probability ?? "";
      fill(share, typeof probability === "number" ? `${(100 * probability).toFixed(1)}%` : rounded(probability));
      node.ariaCurrent = String(choice === step?.chosen);
    }
  };
  const node = element("ul.probabilities", {}, ...rows.map((row) => row.node));
  node.classList.toggle("many", choices.length > 4);
  return { node, show };
}

/** @returns {Display} */
function drawn(action, /** @type {string} */ colour, /** @type {typeof drawDensity} */ draw) {
  let shownStep = null;
  const canvas = chartCanvas(`Where ${action.name} lies among its possible values`, (surface) => {
    surface.pen.fillStyle = surface.pen.strokeStyle = surface.colour(colour);
    if (shownStep) draw(surface, action, shownStep);
  });
  const show = (step) => {
    shownStep = step;
    canvas.redraw();
  };
  return { node: element(action.distribution ? "div.density" : "div.density.flat", {}, canvas.node), show };
}

function drawHistogram(/** @type {import("./canvas.js").Surface} */ surface, { choices }, { probs, chosen }) {
  const { pen, width, height } = surface;
  const x = new Scale([-0.5, choices.length - 0.5], [12, width - 12]);
  const y = new Scale([0, extent(probs)[1]], [height - 16, 6]);
  const thickness = Math.max(1, (0.8 * width) / choices.length);
  for (const [choice, probability] of probs.entries()) {
    pen.fillRect(x.pixel(choice) - thickness / 2, y.start, thickness, y.pixel(probability) - y.start);
  }
  drawBase(surface, x, [[0, choices[0]], [choices.length - 1, choices.at(-1)]], chosen);
}

function drawDensity(/** @type {import("./canvas.js").Surface} */ surface, action, step) {
  const { pen, width, height } = surface;
  const { low, high, distribution } = action;
  // Bounds keep the picture still from step to step. It widens only for what lies outside them.
  const spread = [low ?? step.mean - 3.5 * step.std, high ?? Number(step.mean) + 3.5 * step.std];
  const margin = distribution === "gaussian" ? (spread[1] - spread[0]) / 4 : 0;
  const x = new Scale(extent([spread[0] - margin, spread[1] + margin, step.values, step.mean]), [12, width - 12]);
  if (distribution) {
    const values = Array.from({ length: 201 }, (_, at) => x.low + (at / 200) * (x.high - x.low));
    // A narrow peak would fall between those values.
    if (Number.isFinite(step.mean)) values.push(step.mean);
    const densities = values.sort((a, b) => a - b).map((value) => density(action, step, value) || 0);
    const y = new Scale([0, extent(densities)[1] || 1], [height - 16, 4]);
    pen.beginPath();
    values.forEach((value, at) => pen.lineTo(x.pixel(value), y.pixel(densities[at])));
    pen.lineWidth = 1.5;
    pen.stroke();
    pen.lineTo(x.end, y.start);
    pen.lineTo(x.start, y.start);
    pen.globalAlpha = 0.16;
    pen.fill();
    pen.globalAlpha = 1;
  }
  const marks = low !== null && high !== null ? [low, (low + high) / 2, high] : x.ticks(60);
  drawBase(surface, x, marks.map((value) => [value, tickLabel(value)]), step.values);
}

/** The density of an action's value, up to a constant factor. */
function density({ distribution, low, high }, step, /** @type {number} */ value) {
  const bell = (at, mean, std) => Math.exp(-(((at - mean) / std) ** 2) / 2);
  if (distribution === "gaussian") return bell(value, step.mean, step.std);
  const squashed = (2 * (value - low)) / (high - low) - 1;
  return bell(Math.atanh(squashed), step.inner_mean, step.inner_std) / (1 - squashed ** 2);
}

/** The axis with its labelled values, and a pin at the action that was taken. */
function drawBase({ pen, height, colour }, x, /** @type {[number, string][]} */ labels, /** @type {number} */ taken) {
  const level = height - 16;
  Object.assign(pen, { fillStyle: colour("line"), textAlign: "center" });
  pen.fillRect(x.start, level, x.end - x.start, 1);
  pen.fillStyle = colour("muted");
  for (const [value, text] of labels) {
    pen.fillRect(x.pixel(value) - 0.5, level, 1, 3);
    pen.fillText(text, x.pixel(value), height - 5);
  }
  if (!Number.isFinite(taken)) return;
  pen.fillStyle = colour("text");
  pen.fillRect(x.pixel(taken) - 0.75, 4, 1.5, level - 4);
  pen.beginPath();
  pen.arc(x.pixel(taken), 4, 3.5, 0, 2 * Math.PI);
  pen.fill();
}
