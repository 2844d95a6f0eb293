// Which charts a player has: rewards, their sum, the value estimate, and the chosen parts of action and observation.

import { colourOf, plotId } from "./components.js";
import { drawBand, drawBars, drawChoices, drawLine } from "./marks.js";
import { Track } from "./track.js";

/**
 * @typedef {import("./player.js").Player} Player
 * @typedef {import("./episode.js").Lane} Lane
 */

/** With more agents than there are colours, rewards are drawn only for the chosen one. */
const MOST_LANES = 8;
/** A chart of a component loads every block of its lane. With more blocks than this, the reader must ask for it. */
const MOST_BLOCKS_UNASKED = 16;

/** The ids of the components that have a chart until the reader chooses. */
export function usualPlots(/** @type {Lane} */ lane) {
  if (lane.length > MOST_BLOCKS_UNASKED * lane.steps_per_block) return new Set();
  const firstOf = (components, count) => components.filter(({ kind }) => kind !== "text").slice(0, count);
  const actions = firstOf(lane.actions, 2).map((action) => plotId("action", action));
  // The first few of many components, or of a board's cells, would be an arbitrary choice.
  const observed = lane.components.length <= 8 && !lane.images.length ? firstOf(lane.components, 4) : [];
  return new Set([...actions, ...observed.map((component) => plotId("observation", component))]);
}

/** @returns {[string, () => Track][]} An id for each of the player's tracks, with the function that makes it. */
export function tracks(/** @type {Player} */ player) {
  const { lane, plotted, episode } = player;
  const rewarded = (episode.lanes.length <= MOST_LANES ? episode.lanes : [lane]).filter((each) => each.rewards);
  const found = [];
  if (rewarded.length) found.push(["reward", () => rewardTrack(player, rewarded)]);
  if (rewarded.length) found.push(["sum", () => sumTrack(player, rewarded)]);
  if (lane.value) found.push(["value", () => valueTrack(player, lane)]);
  const groups = [["action", lane.actions, actionTrack], ["observation", lane.components, observationTrack]];
  for (const [group, components, makeTrack] of groups) {
    for (const [index, component] of components.entries()) {
      const id = plotId(group, component);
      if (plotted.has(id) && component.kind !== "text") found.push([id, () => makeTrack(player, lane, index)]);
    }
  }
  return found.map(([id, make]) => [`${lane.index} ${id}`, make]);
}

const titleFor = (/** @type {Player} */ player, lane, title) => (player.hasAgents ? `${title} of ${lane.name}` : title);

function rewardLayer(/** @type {Player} */ player, /** @type {Lane} */ lane) {
  return { lane, colour: colourOf(player, lane, "reward"), label: player.hasAgents && lane.name };
}

function rewardTrack(/** @type {Player} */ player, /** @type {Lane[]} */ lanes) {
  const layers = lanes.map((lane, at) => {
    return { ...rewardLayer(player, lane), draw: drawBars, values: lane.rewards, place: [at, lanes.length] };
  });
  return new Track(player.view, { title: "Reward", layers, fromZero: true });
}

function sumTrack(/** @type {Player} */ player, /** @type {Lane[]} */ lanes) {
  const layers = lanes.map((lane) => {
    return { ...rewardLayer(player, lane), draw: drawLine, values: lane.running_sum, holds: true };
  });
  return new Track(player.view, { title: "Running sum", layers, fromZero: true });
}

function valueTrack(/** @type {Player} */ player, /** @type {Lane} */ lane) {
  const { estimates, returns, gamma, is_partial: dashed, notes } = lane.value;
  const colour = colourOf(player, lane, "value");
  const layers = [{ lane, draw: drawLine, colour, values: estimates, label: "estimate" }];
  const label = `realised return${gamma === null ? "" : `, γ = ${gamma}`}`;
  if (returns) layers.push({ lane, draw: drawLine, colour: "muted", values: returns, label, dashed });
  return new Track(player.view, { title: titleFor(player, lane, "Value"), layers, notes });
}

function actionTrack(/** @type {Player} */ player, /** @type {Lane} */ lane, /** @type {number} */ index) {
  const { name, choices, distribution } = lane.actions[index];
  const [values, probs, lows, highs] = [[], [], [], []];
  const colour = colourOf(player, lane, "action");
  const layers = [{ lane, draw: choices ? drawChoices : drawLine, colour, values, probs }];
  const hasBand = distribution && !choices;
  if (hasBand) layers.unshift({ lane, draw: drawBand, colour, lows, highs });
  const hint = hasBand ? "band: mean ± std" : distribution && "shade: probability";
  const track = new Track(player.view, { title: titleFor(player, lane, name), layers, choices, hint });
  return filledFromBlocks(track, lane, (block) => {
    const { chosen, mean, std, ...lists } = block.actions[index];
    values.push(...(choices ? chosen : lists.values));
    if (choices && distribution) probs.push(...lists.probs);
    if (hasBand) lows.push(...mean.map((centre, at) => Number(centre) - Number(std[at])));
    if (hasBand) highs.push(...mean.map((centre, at) => Number(centre) + Number(std[at])));
  });
}

function observationTrack(/** @type {Player} */ player, /** @type {Lane} */ lane, /** @type {number} */ index) {
  const [title, values] = [titleFor(player, lane, lane.components[index].name), []];
  const layers = [{ lane, draw: drawLine, colour: colourOf(player, lane, "observation"), values }];
  const track = new Track(player.view, { title, layers });
  return filledFromBlocks(track, lane, (block) => values.push(...block.components[index]));
}

/** The track, whose values `take` goes on to collect. Blocks are asked for one by one, to leave room for frames. */
function filledFromBlocks(/** @type {Track} */ track, /** @type {Lane} */ lane, take) {
  const collect = async () => {
    for (let position = 0; position < lane.length; position += lane.steps_per_block) {
      take(await lane.steps(position));
      if (!track.node.isConnected) return;
      track.update();
    }
  };
  collect().catch((error) => track.fail(error));
  return track;
}
