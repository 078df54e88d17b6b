// The table of an open node: every holder of every card.

import { h } from "./dom.js";
import { listed, memory, period } from "./formats.js";
import { table } from "./parts.js";
import { splitInWords } from "./states.js";

const HEADERS = ["Card", "State", "Holder", "Team", "The holder's share"];
const ROLES = {
  pod: "Pod",
  borrower: "Borrower",
  leaving: "Terminating",
  slot: "Commitment",
  later: "Booked",
  nominee: "Held for",
  others: "Other teams",
};

export function holderTable(node) {
  return table(`Holders on ${node.name}`, HEADERS, node.cards.map(cardLines));
}

function cardLines(card) {
  const rowspan = Math.max(card.holders.length, 1);
  const aboutCard = [
    h("td", { rowspan }, `Card ${card.index}`, h("small.below", null, card.id)),
    h("td", { rowspan }, splitInWords(card.split), card.note && ` (${card.note})`),
  ];
  const lines = card.holders.map((holder) => holderCells(card, holder));
  if (!lines.length) lines.push(h("td", { colspan: 3 }));
  const spec = card.found ? "tr.found" : "tr";
  return lines.map((cells, index) => h(spec, null, index === 0 && aboutCard, cells));
}

function holderCells(card, holder) {
  // A card that is only counted may not publish its size.
  const hasMemory = holder.memoryMib > 0 && card.memoryMib > 1;
  const parts = listed([
    hasMemory && `${memory(holder.memoryMib)} of memory`,
    holder.cores > 0 && `${holder.cores}% of its cores`,
  ]);
  return [
    h("td.holder", null,
      h("small", null, ROLES[holder.role]),
      " ",
      h("bdi", null, holder.name),
      h("small.below", null, period(holder.start, holder.end))),
    h("td.team", null, holder.team),
    h("td", null, `${holder.percent}% of the card`, h("small.below", null, parts)),
  ];
}
