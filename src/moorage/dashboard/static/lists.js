// The panels that are short lists: faults, rollouts and functions.

import { h } from "./dom.js";
import { count, duration, listed, number, sum } from "./formats.js";
import {
  bar, choice, detail, empty, figure, heading, name, pager, pill, rows, strong, top,
} from "./parts.js";

const NODE_TONES = { complete: "good", in_progress: "busy", erroring: "bad", blocked: "bad" };

export function faults(view, choices) {
  const page = view.boards.faults;
  return [
    heading("Faults", page.total > 0 && `${number(page.total)} open`, pager("faults", page)),
    rows(page, (row) => fault(view, row)) ?? empty(view, choices, ["repair"], "No fault is open."),
  ];
}

function fault(view, row) {
  // A team's list has only the nodes that it is on.
  const isListed = row.node && !view.team;
  const toNode = isListed && choice(".plain", { q: row.node, open: row.node }, null, `Show ${row.node}`);
  return [
    top(name(row.name), pill(row), figure(`open for ${duration(view.now - row.since)}`)),
    detail(row.detail),
    toNode,
  ];
}

export function rollouts(view, choices) {
  const page = view.boards.rollouts;
  return [
    heading("Rollouts", "", pager("rollouts", page)),
    rows(page, rollout) ?? empty(view, choices, ["maintenance"], "There is no rollout."),
  ];
}

function rollout(row) {
  const all = sum(Object.values(row.nodes));
  const begun = Object.entries(NODE_TONES).map(([status, tone]) => [tone, row.nodes[status] ?? 0]);
  const done = figure(strong(number(row.nodes.complete ?? 0)), ` of ${count(all, "node")} done`);
  return [
    top(name(row.name), pill(row), done),
    bar([...begun, ["free", all - sum(begun.map(([, nodes]) => nodes))]]),
    detail(row.detail),
  ];
}

export function functions(view, choices) {
  const page = view.boards.functions;
  return [
    heading("Functions", "", pager("functions", page)),
    rows(page, version) ?? empty(view, choices, ["functions"], "No function is deployed."),
  ];
}

function version(row) {
  const ready = figure(strong(number(row.ready)), ` of ${count(row.instances, "instance")} ready`);
  const calls = row.calls > 0 && `${count(row.calls, "call")} at the recent peak`;
  return [
    top(name(row.name), pill(row), ready),
    detail(listed([row.detail, `at most ${count(row.most, "instance")}`, calls], " · ")),
  ];
}
