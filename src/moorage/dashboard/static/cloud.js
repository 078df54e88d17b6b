// The cloud's pools, and the instances that may be billed.

import { h } from "./dom.js";
import { count, dollars } from "./formats.js";
import { TONES, bar, detail, empty, figure, heading, name, pager, pill, rows, strong, top } from "./parts.js";

export function cloud(view, choices) {
  const { pools, rentals } = view.boards;
  return [
    heading("Cloud", count(rentals.total, "instance"), pager("pools", pools)),
    rows(pools, (row) => pool(row, view)),
    rentals.total > 0 && h(".rentals", null, rows(rentals, rental), pager("rentals", rentals)),
    !pools.total && !rentals.total && empty(view, choices, ["burst"], "There is no NodePool."),
  ];
}

function pool(row, view) {
  const exists = row.hourlyUsd != null;
  const hasBudget = row.budgetUsd != null;
  const budget = hasBudget ? `/h of ${dollars(row.budgetUsd)}/h` : "/h, no budget";
  const spend = figure(view.team && "all teams: ", strong(dollars(row.hourlyUsd)), budget);
  return [
    top(name(row.name), pill(row), exists && spend),
    hasBudget && budgetBar(row),
    TONES[row.tone] === "bad" && !view.team && detail(row.detail),
  ];
}

function budgetBar({ hourlyUsd, budgetUsd }) {
  const left = budgetUsd - hourlyUsd;
  let tone = "busy";
  if (left < budgetUsd / 10) tone = "warm";
  if (left < 0) tone = "bad";
  return bar([[tone, hourlyUsd * 100], ["free", left * 100]]);
}

function rental(row) {
  return [
    top(name(row.name), pill(row), figure(`${dollars(row.hourlyUsd)}/h, ${dollars(row.costUsd)} so far`)),
    detail(row.detail),
  ];
}
