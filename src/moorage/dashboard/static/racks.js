// Cards summed by a level of the default Topology. Choosing one lists its nodes.

import { h } from "./dom.js";
import { count, number, sum } from "./formats.js";
import { heading, name, nodeFilter, pager, switcher } from "./parts.js";
import { partOf, splitBar } from "./states.js";

/** The last word of a label's key, as "rack" of "example.com/rack". */
const levelName = (label) => label.split("/").at(-1);

export function racks(view, choices) {
  const { levels, level, page } = view.racks;
  if (!page.total) return null;
  const options = levels.map((label) => (
    { label: levelName(label), change: { level: label, racks: 0 }, isChosen: label === level }
  ));
  const note = view.team ? `all teams, by ${level}` : `by ${level}`;
  return [
    heading("Racks", note, pager("racks", page), levels.length > 1 && switcher("Level", options)),
    h(".boxes", null, page.rows.map((rack) => box(rack, choices))),
  ];
}

function box(rack, choices) {
  const path = rack.name.split("/").map((value) => (value === "-" ? "no label" : value));
  const free = number(partOf(rack.cards, "free") / 100);
  return nodeFilter(".box", choices, "rack", rack.name,
    name(path.join(" / ")),
    splitBar(rack.cards),
    h("small", null, `${free} of ${count(sum(rack.cards) / 100, "card")} free`),
    h("small", null, `${number(rack.idleNodes)} of ${count(rack.nodes, "node")} idle`));
}
