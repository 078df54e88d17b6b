// The fleet's cards: their sums, and each node. A split is hundredths of a card, in the order of STATES.

import { h } from "./dom.js";
import { bar, capital, choice, count, empty, heading, name, number, pager, period } from "./parts.js";

const STATES = {
  used: "running pods",
  committed: "set aside and idle",
  lent: "set aside, borrowed",
  draining: "maintenance, cordons",
  broken: "unhealthy or down",
  free: "held by nobody",
};
const NAMES = Object.keys(STATES);
const ROLES = {
  pod: "Pod",
  borrower: "Borrower",
  leaving: "Terminating",
  slot: "Commitment",
  later: "Booked",
  nominee: "Held for",
};

const sum = (split) => split.reduce((a, b) => a + b, 0);
const splitBar = (split) => bar(NAMES.map((state, index) => [state, split[index]]));
const shortModel = (model) => model.replace(/^NVIDIA[- ]/, "");
const memory = (mib) => (mib < 1024 ? `${mib} MiB` : `${number(Math.round(mib / 102.4) / 10)} GiB`);

export function summary(view, choices) {
  const tiles = NAMES.map((state, index) => {
    const chosen = choices.state === state;
    return choice(`.tile.${state}`, { state: chosen ? "" : state, nodes: 0 }, { "aria-pressed": String(chosen) },
      h("span.label", null, h("i.swatch"), capital(state)),
      h("strong", null, number(view.cards[index] / 100)),
      h("small", null, STATES[state]));
  });
  const all = h(".tile.all", null,
    h("span.label", null, "Cards"),
    h("strong", null, number(sum(view.cards) / 100)),
    h("small", null, `on ${count(view.hosts, "node")}`));
  return [h(".tiles", null, all, tiles), splitBar(view.cards)];
}

export function nodes(view, choices) {
  const models = view.models.map(([model, split]) => {
    const chosen = choices.model === model;
    return choice(".model", { model: chosen ? "" : model, nodes: 0 }, { "aria-pressed": String(chosen), title: model },
      h("span", null, h("bdi", null, shortModel(model)), h("small", null, number(sum(split) / 100))),
      splitBar(split));
  });
  const { rows, total } = view.nodes;
  const filtered = choices.state || choices.model;
  const note = [count(total, "node"), choices.state && `with ${choices.state} cards`].filter(Boolean).join(" ");
  const clear = filtered && choice(".plain", { state: "", model: "", nodes: 0 }, null, "Show all");
  return [
    heading("Cards", note, clear, pager("nodes", view.nodes)),
    models.length > 0 && h(".models", null, models),
    rows.length
      ? h("ul.rows", null, rows.map((row) => node(row, choices)))
      : empty(view, choices, [], filtered ? "No node has such cards." : "No node has cards yet."),
  ];
}

function node(row, choices) {
  const open = choices.open === row.name;
  const models = [...new Set(row.cards.map((card) => shortModel(card.model)))].join(", ");
  const words = choices.q.toLowerCase().split(/\s+/).filter(Boolean);
  return h("li.node", null,
    choice(".line", { open: open ? "" : row.name }, { "aria-expanded": String(open) },
      h("span.who", null, name(row.name), h("small", { title: models }, models)),
      h("span.cards", null, row.cards.map((card) => tile(card, words)))),
    row.note && h("p.trouble", null, capital(row.note)),
    open && table(row));
}

function tile(card, words) {
  const { split, holders } = card;
  const taken = split.slice(0, -1);
  const state = sum(taken) ? NAMES[taken.indexOf(Math.max(...taken))] : "free";
  const found = holders.find((holder) => words.some((word) => holder.name.toLowerCase().includes(word)));
  const present = holders.filter((holder) => holder.role !== "later");
  const first = found ?? present[0];
  const pods = present.filter((holder) => holder.role !== "slot");
  const more = pods.length > 1 ? `+${pods.length - 1}` : "";
  const [own, namespace] = first ? first.name.split("/").reverse() : [];
  const usage = split[0] === 100 && !more ? namespace : `${split[0]}%`;
  const lines = first
    ? [own, card.note || (state === "used" ? usage : state)]
    : [state, card.note || (holders.length > 0 && "booked later")];
  const title = [`Card ${card.index}: ${parts(split)}`, ...holders.map((x) => `${ROLES[x.role]} ${x.name}`)];
  return h(`span.card.${state}${found ? ".found" : ""}`, { title: title.join("\n") },
    h("bdi.first", null, lines[0]),
    h("small", null, h("bdi", null, lines[1]), h("span", null, more)),
    splitBar(split));
}

function parts(split) {
  const present = NAMES.map((state, index) => [state, split[index]]).filter(([, part]) => part);
  return present.map(([state, part]) => (part === 100 ? state : `${part}% ${state}`)).join(", ");
}

function table(row) {
  const cells = (tag, values) => values.map((value) => h(tag, null, value));
  const lines = row.cards.flatMap((card) => {
    // A card that is only counted may not publish its size.
    const share = (x) => [`${x.percent}%`, card.memoryMib > 1 && memory(x.memoryMib), x.cores && `${x.cores} cores`];
    const holders = card.holders.map((x) => [
      [h("small", null, ROLES[x.role]), " ", h("bdi", null, x.name), h("small.when", null, period(x.start, x.end))],
      x.team,
      share(x).filter(Boolean).join(", "),
    ]);
    const rowspan = Math.max(holders.length, 1);
    const lead = [
      h("td", { rowspan }, card.index, h("small.when", null, card.id)),
      h("td", { rowspan }, parts(card.split), card.note && ` (${card.note})`),
    ];
    return (holders.length ? holders : [["", "", ""]]).map((x, i) => h("tr", null, i === 0 && lead, cells("td", x)));
  });
  const head = h("tr", null, cells("th", ["Card", "State", "Holder", "Team", "Share"]));
  return h(".scroll", null, h("table", null, h("thead", null, head), h("tbody", null, lines)));
}
