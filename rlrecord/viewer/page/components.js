// What the panels and the charts of a lane's actions and observations share.

import { element, icon, seriesColour, tinted } from "./dom.js";

/** The series whose colour each kind of value has. */
const HUES = { observation: 0, action: 1, reward: 2, value: 4 };

/** The name of a colour. It tells agents apart if there are several, and otherwise kinds of value. */
export function colourOf(/** @type {import("./player.js").Player} */ player, lane, /** @type {keyof HUES} */ kind) {
  return seriesColour(player.hasAgents ? lane.index : HUES[kind]);
}

/** What names a component's chart, in the address too. */
export const plotId = (/** @type {"action" | "observation"} */ group, { name }) => `${group}/${name}`;

/**
 * A component's name. Unless it holds text, it is a button that adds or removes its chart.
 * @param {import("./player.js").Player} player
 * @param {import("./episode.js").Lane} lane
 * @param {"action" | "observation"} group
 * @param {{name: string, kind: string}} component
 * @returns {{node: HTMLElement, show: (plotted: Set<string>) => void}}
 */
export function componentName(player, lane, group, component) {
  const [id, name] = [plotId(group, component), element("span", {}, component.name)];
  if (component.kind === "text") return { node: element("span.name", { title: component.name }, name), show() {} };
  const attributes = { title: `Chart ${component.name} over time`, onclick: () => player.togglePlot(lane, id) };
  const node = tinted(element("button.name", attributes, icon("chart"), name), colourOf(player, lane, group));
  const show = (/** @type {Set<string>} */ plotted) => {
    if (node.ariaPressed !== String(plotted.has(id))) node.ariaPressed = String(plotted.has(id));
  };
  return { node, show };
}

/**
 * The block that has a lane's step at a tick, and the step's index in it. It also asks for what comes next.
 * @param {import("./episode.js").Lane} lane
 * @param {"steps" | "infos"} kind
 * @returns {Promise<{block: any, index: number, hasEnded: boolean}>} `block` is null where the lane has no position.
 */
export async function loadBlock(lane, kind, /** @type {number} */ tick, /** @type {number[]} */ ahead) {
  const [{ position, state }, later] = [lane.at(tick), lane.at(ahead.at(-1) ?? tick).position];
  const loading = position === null ? null : lane[kind](position);
  if (later !== null) lane[kind](later);
  const block = await loading;
  return { block, index: position - block?.start, hasEnded: state === "ended" };
}
