// The numbers and texts that an agent observed at a step.

import { componentName, loadBlock } from "./components.js";
import { element, fill, footnote, section, setNumber } from "./dom.js";
import { counted, NOTHING } from "./text.js";

/**
 * @param {import("./player.js").Player} player
 * @param {import("./episode.js").Lane} lane
 * @returns {import("./player.js").Panel | null}
 */
export function observationPanel(player, lane) {
  if (!lane.components.length && !lane.observation_notes.length) return null;
  const names = lane.components.map((component) => componentName(player, lane, "observation", component));
  const values = lane.components.map(({ kind }) => element(kind === "number" ? "data" : "span"));
  const entries = names.map((name, at) => {
    return element(`div.${lane.components[at].kind}`, {}, element("dt", {}, name.node), element("dd", {}, values[at]));
  });
  const [own, cells] = [false, true].map((isDrawn) => {
    return entries.filter((_, at) => lane.components[at].is_drawn === isDrawn);
  });
  const list = element("dl.components", {}, ...own);
  // A picture shows these already, and they would push the infos off the screen.
  const summary = element("summary.muted", {}, `${counted(cells.length, "value")} of the picture`);
  const folded = cells.length > 0 && element("details", {}, summary, element("dl.components", {}, ...cells));

  async function load(/** @type {number} */ tick, /** @type {number[]} */ ahead) {
    const { block, index, hasEnded } = await loadBlock(lane, "steps", tick, ahead);
    return () => {
      const { plotted } = player;
      for (const [at, { kind }] of lane.components.entries()) {
        const value = hasEnded ? block.last?.[at] : block?.components[at][index];
        if (kind === "number") setNumber(values[at], value);
        else fill(values[at], value ?? NOTHING).title = values[at].textContent;
        names[at].show(plotted);
      }
    };
  }
  return { node: section("observation", "Observation", list, folded, footnote(lane.observation_notes)), load };
}
