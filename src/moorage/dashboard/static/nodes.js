// The list of nodes, and its filters. A node opens to a table of all that its tiles leave out.

import { cardTile } from "./card-tile.js";
import { h } from "./dom.js";
import { capital, cards, count, listed, shortModel, sum } from "./formats.js";
import { holderTable } from "./holders.js";
import { choice, empty, heading, name, nodeFilter, opener, pager, rows } from "./parts.js";
import { splitBar } from "./states.js";

export function nodes(view, choices) {
  const isFiltered = Boolean(choices.state || choices.model || choices.rack);
  const kind = listed([choices.state, shortModel(choices.model)], " ");
  const note = listed([
    count(view.nodes.total, "node"),
    view.team && "that this team is on",
    choices.rack && `in ${choices.rack}`,
    kind && `with ${kind} cards`,
  ], " ");
  // It stays while nothing is filtered, so that it keeps the focus when it is pressed.
  const showAll = choice(".plain", { state: "", model: "", rack: "", nodes: 0 },
    { "aria-disabled": String(!isFiltered) }, "Show all");
  const otherwise = view.team ? "This team holds no card." : "No node has cards yet.";
  return [
    heading("Cards", note, showAll, pager("nodes", view.nodes)),
    view.models.length > 0 && h(".boxes", null, view.models.map((pair) => modelBox(view, choices, ...pair))),
    rows(view.nodes, (row) => node(row, choices))
      ?? empty(view, choices, [], isFiltered ? "No node has such cards." : otherwise),
  ];
}

function modelBox(view, choices, model, split) {
  const size = cards(sum(split)) + (view.team ? " in all" : "");
  return nodeFilter(".box.model", choices, "model", model,
    h("span.top", null, h("bdi", null, shortModel(model)), h("small.figure", null, size)),
    splitBar(split));
}

function node(row, choices) {
  const models = [...new Set(row.cards.map((card) => shortModel(card.model)))].join(", ");
  return [
    opener(".line", choices, "open", row.name,
      h("span.who", null, name(row.name), h("small", null, models)),
      h("span.cards", null, row.cards.map(cardTile))),
    row.note && h("p.trouble", null, capital(row.note)),
    choices.open === row.name && holderTable(row),
  ];
}
