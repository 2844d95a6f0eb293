// The infos of a step: those that came with its observation, and those that followed its action.

import { loadBlock } from "./components.js";
import { element, fill, section } from "./dom.js";

/**
 * @param {import("./episode.js").Lane} lane
 * @returns {import("./player.js").Panel | null}
 */
export function infosPanel(lane) {
  if (lane.infos_per_block === null) return null;
  const lists = element("div.info-lists");

  async function load(/** @type {number} */ tick, /** @type {number[]} */ ahead) {
    const { block, index, hasEnded } = await loadBlock(lane, "infos", tick, ahead);
    const found = hasEnded
      ? [infoList("new_infos", "after the last action", block.new_infos?.[index - 1])]
      : [
          infoList("infos", "with the observation", block?.infos?.[index]),
          infoList("new_infos", "after the action", block?.new_infos?.[index]),
        ];
    return () => fill(lists, ...(found.some((list) => list) ? found : [element("p.muted", {}, "None at this step")]));
  }
  return { node: section("infos", "Infos", lists), load };
}

function infoList(/** @type {string} */ column, /** @type {string} */ when, /** @type {string[][]} */ pairs) {
  if (!pairs?.length) return null;
  const entries = pairs.map(([key, text]) => element("div", {}, element("dt", {}, key), element("dd", {}, text)));
  return element(`div.${column}`, {}, element("p.muted", { title: column }, when), element("dl", {}, ...entries));
}
