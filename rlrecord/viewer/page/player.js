// One episode's player: what happened at the cursor's step, beside charts of the whole episode.

import { actionPanel } from "./action.js";
import { element, endingBadge, facts, fill, footnote, icon, message, notices, number, swatch } from "./dom.js";
import { infosPanel } from "./infos.js";
import { laneChart } from "./lanes.js";
import { observationPanel } from "./observation.js";
import { imagePanel, renderPanel } from "./pictures.js";
import { isServed } from "./source.js";
import { rounded, shortId } from "./text.js";
import { tracks, usualPlots } from "./tracks.js";

/**
 * @typedef {import("./episode.js").Lane} Lane
 *
 * @typedef {object} Panel Shows one aspect of a step.
 * @property {HTMLElement} node
 * @property {import("./cursor.js").Follower} load
 */

export class Player {
  /** @type {Map<Lane, Panel[]>} */
  #panels = new Map();
  /** @type {Lane | null} The lane whose step is on screen. */
  #shownLane = null;
  #status = element("div.status");
  #lanePictures = element("div.group");
  #laneDetails = element("div.group");
  #tracks = element("div.group");
  /** @type {Map<string, import("./track.js").Track>} By their ids. */
  shownTracks = new Map();

  /**
   * @param {import("./episode_view.js").EpisodeView} view
   * @param {import("./episode.js").Episode} episode
   * @param {number} laneIndex
   */
  constructor(view, episode, laneIndex) {
    Object.assign(this, { view, episode, hasAgents: episode.lanes.length > 1 });
    /** The chosen lane, which the charts describe. */
    this.lane = episode.lanes[laneIndex] ?? episode.lanes[0];
    this.heading = this.#heading();
    this.render = episode.renders && guarded(renderPanel(episode), view);
    this.laneChart = this.hasAgents ? laneChart(this) : null;
    const laneNotes = episode.lanes.flatMap((lane) => {
      return lane.notes.map((note) => (this.hasAgents ? `${lane.name}: ${note}` : note));
    });
    const pictures = element("div.pictures", {}, this.render?.node, this.#lanePictures);
    const now = element("div.now", {}, pictures, element("div.card.details", {}, this.#status, this.#laneDetails));
    const lacking = footnote([...new Set(episode.lanes.flatMap((lane) => lane.chart_notes))]);
    const charts = element("div.card.tracks", {}, this.laneChart?.node, this.#tracks, view.timeline.axis(), lacking);
    const count = Number(episode.renders !== null) + Math.max(...episode.lanes.map((lane) => lane.images.length));
    const body = element("div.player-body", { "data-pictures": ["none", "one"][count] ?? "several" }, now, charts);
    this.node = element("article.player", {}, this.heading, ...notices([...episode.notes, ...laneNotes]), body);
    this.showTracks();
    view.cursor.follow((tick, ahead) => this.#load(tick, ahead));
  }

  /** @returns {import("./address.js").Choice} */
  get choice() {
    return { key: this.episode.key, lane: this.lane.index };
  }

  /** The ids of the components that have a chart. */
  get plotted() {
    return this.view.plotted ?? usualPlots(this.lane);
  }

  /** Shows this lane's steps, whoever acts. */
  choose(/** @type {Lane} */ lane) {
    this.lane = lane;
    this.view.followsTurn = false;
    this.view.update();
  }

  /** Adds or removes the chart of one of a lane's components. */
  togglePlot(/** @type {Lane} */ lane, /** @type {string} */ id) {
    const plotted = new Set(this.plotted);
    if (!plotted.delete(id)) plotted.add(id);
    [this.lane, this.view.plotted] = [lane, plotted];
    this.view.update();
  }

  showTracks() {
    const kept = this.shownTracks;
    this.shownTracks = new Map(tracks(this).map(([id, make]) => [id, kept.get(id) ?? make()]));
    fill(this.#tracks, ...[...this.shownTracks.values()].map((track) => track.node));
  }

  #heading() {
    const { episode, lane, hasAgents } = this;
    const name = episode.eps_id ?? episode.key;
    const title = element("h2", { title: name }, "Episode ", element("span.id", {}, shortId(name)));
    const known = [
      [lane.returnName, !hasAgents && lane.rewards && number(lane.return)],
      [lane.complete ? "length" : "steps shown", !hasAgents && rounded(lane.length)],
      ["agents", hasAgents && rounded(episode.lanes.length)],
      ["iteration", lane.iteration !== null && rounded(lane.iteration)],
      ["phase", episode.phase],
      ["policy", episode.lanes.every((each) => each.policy === lane.policy) && lane.policy],
      ["run", episode.run],
    ];
    const about = facts(known.filter(([, value]) => value));
    const isCut = episode.lanes.some((each) => each.gaps.length);
    const cut = isCut && element("span.incomplete", {}, icon("notice"), "incomplete");
    return element("header.heading", {}, title, cut, !hasAgents && endingBadge(lane.end), about);
  }

  /** The chosen lane if it acts at the tick. Otherwise one that does, if the player follows the turn. */
  #laneAt(/** @type {number} */ tick) {
    const acts = (/** @type {Lane} */ lane) => lane.at(tick).state === "acts";
    return (this.view.followsTurn && !acts(this.lane) && this.episode.lanes.find(acts)) || this.lane;
  }

  #panelsOf(/** @type {Lane} */ lane) {
    if (!this.#panels.has(lane)) {
      const pictures = lane.images.map((_, index) => imagePanel(lane, index, this.hasAgents));
      const details = [actionPanel(this, lane), observationPanel(this, lane), infosPanel(lane)];
      const panels = [...pictures, ...details.filter((panel) => panel)];
      this.#panels.set(lane, panels.map((panel) => guarded(panel, this.view)));
    }
    return this.#panels.get(lane);
  }

  async #load(/** @type {number} */ tick, /** @type {number[]} */ ahead) {
    const lane = this.#laneAt(tick);
    const panels = this.#panelsOf(lane);
    const draws = await Promise.all([this.render, ...panels].map((panel) => panel?.load(tick, ahead)));
    return () => {
      if (lane !== this.#shownLane) {
        const nodes = panels.map((panel) => panel.node);
        fill(this.#lanePictures, ...nodes.slice(0, lane.images.length));
        fill(this.#laneDetails, ...nodes.slice(lane.images.length));
        this.#shownLane = lane;
      }
      this.#showStatus(lane, tick);
      for (const draw of draws) draw?.();
      for (const chart of [this.laneChart, ...this.shownTracks.values()]) chart?.read(tick);
    };
  }

  /** Says whose step the panels show, and from when it is. */
  #showStatus(/** @type {Lane} */ lane, /** @type {number} */ tick) {
    const { state, position } = lane.at(tick);
    const when = rounded(lane.ticks[position]);
    const said = {
      absent: () => [`Begins at step ${rounded(lane.ticks[0])}`],
      missing: () => ["This step is not in the data"],
      acts: () => [`Step ${when}`, lane.t[position] !== tick && element("span.muted", {}, `t = ${lane.t[position]}`)],
      waits: () => [`Waits since its action at step ${when}`],
      ended: () => [`After the last action, which was at step ${rounded(lane.ticks[position - 1])}`],
    }[state]();
    const who = this.hasAgents && element("b", {}, swatch(lane.index), lane.name);
    const charted = lane !== this.lane && element("span.charted", {}, `Its turn. The charts are of ${this.lane.name}`);
    fill(this.#status, who, ...said, state === "ended" && endingBadge(lane.end), charted);
    this.node.dataset.state = state;
  }
}

/** The panel, which shows a plain message in place of an earlier step if its own cannot be loaded. */
function guarded(/** @type {Panel} */ panel, /** @type {import("./episode_view.js").EpisodeView} */ view) {
  const failure = element("div.failure");
  panel.node.append(failure);
  const showFailure = (/** @type {string} */ text) => {
    if (failure.textContent !== text) fill(failure, text && message("error", text));
    panel.node.classList.toggle("failed", text !== "");
  };
  const load = async (/** @type {number} */ tick, /** @type {number[]} */ ahead) => {
    try {
      const draw = await panel.load(tick, ahead);
      return () => {
        showFailure("");
        draw();
      };
    } catch (error) {
      if (isServed) view.cursor.pause(); // Playing on would ask for every later step in vain.
      return () => showFailure(error.message);
    }
  };
  return { node: panel.node, load };
}
