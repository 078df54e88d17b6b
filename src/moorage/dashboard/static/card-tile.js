// One card in two short lines. A figure in the second line is always of what the first line names.

import { h } from "./dom.js";
import { count, listed, sum } from "./formats.js";
import { STATE_NAMES, partOf, splitBar, splitInWords } from "./states.js";

/** Names in one family differ at their ends, so it is the middle of a long one that is cut. */
const KEPT_AT_THE_END = 4;
const POD_ROLES = ["pod", "borrower", "leaving"];

export function cardTile(card) {
  const state = mainState(card.split);
  const [first, second] = lines(card, state);
  const title = `Card ${card.index}: ${splitInWords(card.split)}`;
  const isOthers = card.holders.length === 1 && card.holders[0].role === "others";
  const spec = listed(["span.card", state, isOthers && "others", card.found && "found"], ".");
  return h(spec, { title },
    shortened(first),
    h("small", null, card.note || second),
    splitBar(card.split));
}

/** The largest part that is not free. */
function mainState(split) {
  const taken = split.slice(0, -1);
  return taken.some(Boolean) ? STATE_NAMES[taken.indexOf(Math.max(...taken))] : "free";
}

function lines(card, state) {
  const present = card.holders.filter((holder) => holder.role !== "later");
  const pods = present.filter((holder) => POD_ROLES.includes(holder.role));
  const found = card.holders.filter((holder) => holder.found);
  if (found.length !== 1 && pods.length > 1) {
    const together = sum(pods.map((pod) => pod.percent));
    return [count(pods.length, "pod"), `hold ${Math.min(together, 100)}%`];
  }
  const holder = found[0] ?? present[0];
  if (!holder) return [state, card.holders.length > 0 && "booked later"];
  if (holder.role === "others") return ["others", holder.percent < 100 ? `hold ${holder.percent}%` : state];

  const [own, namespace] = holder.name.split("/").reverse();
  if (holder.role === "later") return [own, "booked later"];
  if (holder.percent < 100) return [own, `holds ${holder.percent}%`];
  return [own, partOf(card.split, "used") === 100 ? namespace : state];
}

function shortened(text) {
  return h("bdi.first", null,
    h("span.start", null, text.slice(0, -KEPT_AT_THE_END)),
    h("span.end", null, text.slice(-KEPT_AT_THE_END)));
}
