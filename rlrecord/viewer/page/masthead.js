// The bar at the top of every view, which says what the dataset is.

import { link } from "./address.js";
import { element, facts, fill } from "./dom.js";
import { hasOverview } from "./source.js";
import { printable } from "./text.js";

/** The facts that stand in the bar itself. The others are a click away. */
const HEADLINES = ["env", "algorithm", "steps", "iterations"];

const title = element("h1");
const headlines = element("div.headlines");
const allFacts = element("dl.card");
const details = element("details", { hidden: "" }, element("summary.button", {}, "Details"), allFacts);
const brand = fill(hasOverview ? link("a.brand", new URLSearchParams()) : element("span.brand"), "rlrecord");
fill(document.getElementById("masthead"), brand, title, headlines, details);
addEventListener("pointerdown", (event) => (details.open &&= details.contains(event.target)));

/** @param {{title: string, facts: [string, string][]}} overview */
export function showMasthead(overview) {
  document.title = printable(`${overview.title} · rlrecord`);
  fill(title, overview.title).title = title.textContent;
  fill(headlines, facts(HEADLINES.flatMap((wanted) => overview.facts.filter(([name]) => name === wanted))));
  fill(allFacts, ...overview.facts.flatMap(([name, text]) => [element("dt", {}, name), element("dd", {}, text)]));
  details.hidden = !overview.facts.length;
}
