// The panels that are short lists: faults, waiting pods, the cloud, rollouts and functions.

import { h } from "./dom.js";
import { age, bar, choice, count, detail, dollars, empty, heading, name, number, pager, pill } from "./parts.js";

const NODE_TONES = { complete: "good", in_progress: "busy", erroring: "bad", blocked: "bad" };

const top = (...children) => h(".top", null, children);
const figure = (...children) => h("span.figure", null, children);
const rows = (page, row) => page.total > 0 && h("ul.rows", null, page.rows.map((x) => h("li", null, row(x))));

export function faults(view, choices) {
  const page = view.boards.faults;
  const fault = (x) => [top(name(x.name), pill(x), figure(age(view.now - x.since))), h("p.message", null, x.detail)];
  return [
    heading("Faults", "", pager("faults", page)),
    rows(page, fault) || empty(view, choices, ["repair"], "No fault is open."),
  ];
}

export function waiting(view, choices) {
  const page = view.waiting;
  const reasons = view.reasons.map(([reason, n]) => choice(".plain", { q: reason }, null, `${number(n)} ${reason}`));
  const pods = view.reasons.reduce((sum, [, n]) => sum + n, 0);
  return [
    heading("Waiting", count(pods, "pod"), pager("waiting", page)),
    page.total > page.size && h(".reasons", null, reasons),
    rows(page, (row) => [
      top(name(row.name), h("span.pill.idle", null, row.reason), figure(age(view.now - row.since))),
      row.members > 0 && detail(`${count(row.members, "pod")} of this gang`),
      h("p.message", null, row.message),
    ]) || empty(view, choices, [], "No pod is waiting."),
  ];
}

export function cloud(view, choices) {
  const { pools, rentals } = view.boards;
  const spend = (pool) => {
    const limited = pool.budgetUsd != null;
    const left = pool.budgetUsd - pool.hourlyUsd;
    const tone = left < 0 ? "bad" : left < pool.budgetUsd / 10 ? "warm" : "busy";
    const budget = limited ? `/h of ${dollars(pool.budgetUsd)}` : "/h, no budget";
    return [
      top(name(pool.name), pill(pool), figure(h("strong", null, dollars(pool.hourlyUsd)), budget)),
      limited && bar([[tone, pool.hourlyUsd * 100], ["free", left * 100]]),
      pool.tone === 0 && detail(pool.detail),
    ];
  };
  const rental = (x) => [
    top(name(x.name), pill(x), figure(`${dollars(x.hourlyUsd)}/h`)),
    top(detail(x.detail), figure(`${dollars(x.costUsd)} so far`)),
  ];
  return [
    heading("Cloud", count(rentals.total, "instance"), pager("pools", pools)),
    rows(pools, spend),
    rows(rentals, rental),
    pager("rentals", rentals),
    !pools.total && !rentals.total && empty(view, choices, ["burst"], "There is no NodePool."),
  ];
}

export function rollouts(view, choices) {
  const page = view.boards.rollouts;
  const progress = (rollout) => {
    const counts = rollout.nodes;
    const all = Object.values(counts).reduce((a, b) => a + b, 0);
    const begun = Object.entries(NODE_TONES).map(([status, tone]) => [tone, counts[status] ?? 0]);
    return [
      top(name(rollout.name), pill(rollout), figure(h("strong", null, number(counts.complete ?? 0)), ` of ${count(all, "node")}`)),
      bar([...begun, ["free", begun.reduce((left, [, n]) => left - n, all)]]),
      detail(rollout.detail),
    ];
  };
  return [
    heading("Rollouts", "", pager("rollouts", page)),
    rows(page, progress) || empty(view, choices, ["maintenance"], "There is no rollout."),
  ];
}

export function functions(view, choices) {
  const page = view.boards.functions;
  const serving = (x) => {
    const starting = x.instances > x.ready ? ` of ${number(x.instances)}` : "";
    return [
      top(name(x.name), pill(x), figure(h("strong", null, number(x.ready)), `${starting} ready, max ${number(x.most)}`)),
      top(detail(x.detail), x.calls > 0 && figure(count(x.calls, "call"))),
    ];
  };
  return [
    heading("Functions", "", pager("functions", page)),
    rows(page, serving) || empty(view, choices, ["functions"], "No function is deployed."),
  ];
}
