// A lane for each agent on the env's clock: when it joined, when it acted, and how it left.

import { element, endingBadge, fill, number, seriesColour, swatch } from "./dom.js";
import { drawEnding, positionsInView, tickWidth } from "./marks.js";

const STATES = { absent: "not joined", acts: "acts", waits: "waits", missing: "not in the data", ended: "done" };

/**
 * @param {import("./player.js").Player} player
 * @returns {{node: HTMLElement, read: (tick: number) => void}}
 */
export function laneChart(player) {
  const { view, episode } = player;
  const hasPolicies = episode.lanes.some((lane) => lane.policy !== episode.lanes[0].policy);
  const rows = episode.lanes.map((lane) => {
    const attributes = { title: "Show this agent's steps", onclick: () => player.choose(lane) };
    const name = element("button.agent", attributes, swatch(lane.index), element("span", {}, lane.name));
    const state = element("span.state");
    const total = lane.rewards && element("span.reading", {}, lane.returnName, element("b", {}, number(lane.return)));
    const policy = hasPolicies && element("span.muted", {}, lane.policy);
    const header = element("header", {}, name, policy, state, total, endingBadge(lane.end));
    const chart = view.timeline.chart(`When ${lane.name} acted`, (surface, x) => drawLane(surface, x, lane));
    return { lane, name, state, node: element("div.lane", {}, header, chart.node) };
  });
  const onchange = () => {
    view.followsTurn = follow.checked;
    view.update();
  };
  const follow = element("input", { type: "checkbox", onchange });
  const header = element("header", {}, element("h3", {}, "Agents"), element("label", {}, follow, "Follow the turn"));
  const node = element("section.lanes", {}, header, element("div.lane-list", {}, ...rows.map((row) => row.node)));

  function read(/** @type {number} */ tick) {
    follow.checked = view.followsTurn;
    for (const row of rows) {
      const { state } = row.lane.at(tick);
      const isCutOff = state === "ended" && row.lane.end === "unfinished";
      fill(row.state, STATES[isCutOff ? "missing" : state]);
      row.node.dataset.state = state;
      row.name.ariaPressed = String(row.lane === player.lane);
    }
  }
  return { node, read };
}

/** A thin line while the agent is there, with a block for each action, a bracket where it joined, and its ending. */
function drawLane(/** @type {import("./canvas.js").Surface} */ surface, x, /** @type {any} */ lane) {
  const { pen, height, colour } = surface;
  const [level, step] = [height / 2, tickWidth(x)];
  const width = step < 4 ? step : Math.min(step * 0.7, 28);
  pen.save();
  pen.beginPath();
  pen.rect(x.start - 4, 0, x.end - x.start + 4, height);
  pen.clip();
  pen.fillStyle = colour(seriesColour(lane.index));
  const [presence, actions] = [new Path2D(), new Path2D()];
  for (let [position, end] = positionsInView(lane, x); position < end; position++) {
    const [left, next] = [x.pixel(lane.ticks[position]), x.pixel(lane.ticks[position + 1])];
    if (!lane.breaks.has(position + 1)) presence.rect(left, level - 1, next - left, 2);
    actions.roundRect(left - width / 2, level - 5, Math.max(width, 1), 10, step < 4 ? 0 : 2);
  }
  if (!lane.breaks.has(0)) actions.rect(x.pixel(lane.ticks[0]) - width / 2 - 4, 0, 2, height);
  pen.fill(actions);
  pen.globalAlpha = 0.3;
  pen.fill(presence);
  pen.restore();
  drawEnding(surface, x, lane, level);
}
