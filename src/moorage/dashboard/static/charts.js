// Allocation and waits over time, and the same figures as a table.

import { h } from "./dom.js";
import { cards, count, dates, duration, timeOfDay } from "./formats.js";
import { heading, opener, switcher, table } from "./parts.js";
import { plot } from "./plot.js";
import { STATE_NAMES, partOf } from "./states.js";

const withDay = dates({ weekday: "short", hour: "2-digit", minute: "2-digit" });
const HOUR = 3600;

export function charts(view, choices) {
  const points = view.past;
  const spans = switcher("How far back", [
    { label: "Last hour", change: { past: "hour" }, isChosen: choices.past === "hour" },
    { label: "All", change: { past: "" }, isChosen: choices.past !== "hour" },
  ]);
  const time = view.now - points[0].at > HOUR ? withDay : timeOfDay;
  const all = [allocation(view), queue(), waits()];
  return [
    heading(
      "Over time",
      view.team ? "this team's own" : "",
      opener(".plain", choices, "figures", "shown", "As a table"),
      spans),
    h(".charts", null, all.map((chart) => plot(chart, points, time))),
    choices.figures === "shown" && figures(all, points, time),
  ];
}

function allocation(view) {
  const states = view.team ? ["used", "committed"] : STATE_NAMES;
  const series = states.map((state) => (
    { label: state, colour: state, isArea: true, value: (point) => partOf(point.cards, state) }
  ));
  if (view.past.some((point) => point.quota)) {
    series.push({ label: "quota", colour: "ink", value: (point) => point.quota });
  }
  return { title: "Allocation", unit: cards, steps: [100], series };
}

function queue() {
  const unit = (n) => count(n, "pod");
  const waiting = { label: "waiting", colour: "draining", isArea: true, value: (point) => point.waiting };
  return { title: "Pods waiting", unit, steps: [1], series: [waiting] };
}

function waits() {
  const series = [
    { label: "longest wait so far", colour: "broken", value: (point) => point.longestWait },
    { label: "mean wait of those started", colour: "good", isDots: true, value: (point) => point.meanWait },
  ];
  return { title: "Waits", unit: duration, steps: [10, 60, HOUR, 24 * HOUR], series };
}

function figures(all, points, time) {
  const series = all.flatMap((chart) => chart.series.map((one) => ({ ...one, unit: chart.unit })));
  const cell = (one, point) => h("td", null, one.value(point) == null ? "–" : one.unit(one.value(point)));
  const lines = points.toReversed().map((point) =>
    h("tr", null, h("td", null, time(point.at)), series.map((one) => cell(one, point))));
  return table("The charts' figures", ["time", ...series.map((one) => one.label)], lines);
}
