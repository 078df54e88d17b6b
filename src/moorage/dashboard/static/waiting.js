// The work that waits. A row opens to its explanation.

import { h } from "./dom.js";
import { explanation } from "./explanation.js";
import { count, duration, listed, number, sum } from "./formats.js";
import { choice, detail, empty, figure, heading, name, opener, pager, rows } from "./parts.js";

export function waiting(view, choices) {
  const { page, reasons, others } = view.waiting;
  const pods = sum(reasons.map(([, n]) => n));
  const note = listed([count(pods, "pod"), view.team && `and ${number(others)} of other teams`]);
  const searches = reasons.map(([reason, n]) =>
    choice(".plain", { q: reason }, { "data-key": reason }, `${number(n)} ${reason}`));
  return [
    heading("Waiting", note, pager("waiting", page)),
    page.total > page.size && h(".reasons", null, searches),
    rows(page, (row) => waitingRow(view, choices, row), (row) => row.pod)
      ?? empty(view, choices, [], "No pod is waiting."),
  ];
}

function waitingRow(view, choices, row) {
  return [
    opener(".top.opens", choices, "why", row.pod,
      name(row.name),
      row.members > 0 && h("small", null, `${count(row.members, "pod")} of this gang`),
      h("span.pill.idle", null, row.reason),
      figure(`has waited ${duration(view.now - row.since)}`)),
    detail(row.message),
    choices.why === row.pod && explanation(row.pod),
  ];
}
