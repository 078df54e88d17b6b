// The sums of all the fleet's cards.

import { h } from "./dom.js";
import { capital, count, number, sum } from "./formats.js";
import { nodeFilter, strong } from "./parts.js";
import { STATES, STATE_NAMES, partOf, splitBar } from "./states.js";

export function summary(view, choices) {
  const all = h(".tile", null,
    h("span.label", null, view.team ? "Fleet, all teams" : "Fleet"),
    amount(sum(view.cards) / 100, "card"),
    h("small", null, `on ${count(view.hosts, "node")}`));
  const tiles = STATE_NAMES.map((state) =>
    nodeFilter(`.tile.${state}`, choices, "state", state,
      h("span.label", null, h("i.swatch"), capital(state)),
      amount(partOf(view.cards, state) / 100, "card"),
      h("small", null, meaning(view, state))));
  return [h(".tiles", null, all, tiles), splitBar(view.cards)];
}

/** A large number and its unit. */
export function amount(n, unit) {
  return h("span.amount", null, strong(number(n)), n === 1 ? ` ${unit}` : ` ${unit}s`);
}

function meaning(view, state) {
  if (state === "committed" && view.lendable) {
    return `idle; ${number(view.lendable / 100)} can be borrowed`;
  }
  if (state === "free" && view.wholeFree * 100 !== partOf(view.cards, "free")) {
    return `${STATES.free}; ${number(view.wholeFree)} whole`;
  }
  return STATES[state];
}
