// Bookings and maintenance on one axis, in the viewer's time zone.

import { h } from "./dom.js";
import { TONES, choice, dates, detail, empty, heading, name, pager, period, pill } from "./parts.js";

const HOUR = 3600;
const RANGES = {
  day: { seconds: 24 * HOUR, hours: 4, label: dates({ hour: "2-digit", minute: "2-digit" }) },
  week: { seconds: 168 * HOUR, hours: 24, label: dates({ weekday: "short", day: "numeric" }) },
  month: { seconds: 720 * HOUR, hours: 120, label: dates({ month: "short", day: "numeric" }) },
};
const KINDS = { booked: "Booked", planned: "Not promised", window: "Maintenance window", turn: "Under way" };
const PAST = 0.06;

export function timeline(view, choices) {
  const lanes = view.boards.timeline;
  const chosen = Object.hasOwn(RANGES, choices.range) ? choices.range : "week";
  const range = RANGES[chosen];
  const from = view.now - PAST * range.seconds;
  const at = (seconds) => Math.round(((seconds - from) / range.seconds) * 1000) / 10;
  const ranges = Object.keys(RANGES).map((key) =>
    choice("", { range: key }, { "aria-pressed": String(key === chosen) }, key));
  const head = heading("Bookings and maintenance", "", pager("timeline", lanes), h(".switch", null, ranges));
  if (!lanes.total) {
    return [head, empty(view, choices, ["commitments", "maintenance"], "Nothing is booked, and no maintenance is due.")];
  }
  const marks = ticks(view.now, range).filter((tick) => at(tick) > 100 * PAST + 5 && at(tick) < 97);
  const placed = (spec, seconds, text) => h(spec, { style: { left: `${at(seconds)}%` } }, text);
  const grid = () => [marks.map((tick) => placed("i.tick", tick)), placed("i.tick.now", view.now)];
  const labels = [placed("span.now", view.now, "now"), marks.map((tick) => placed("span", tick, range.label(tick)))];
  return [
    head,
    h(".lane.axis", null, h(""), h(".track", null, labels)),
    h("ul.lanes", null, lanes.rows.map((lane) =>
      h("li.lane", null,
        h("", null, h(".top", null, name(lane.name), pill(lane)), detail(lane.detail)),
        h(".track", null, grid(), spans(lane, at))))),
  ];
}

/** Round local times. Hours are added on the wall clock, so ticks stay round when the clocks change. */
function ticks(now, { seconds, hours }) {
  const found = [];
  const date = new Date(now * 1000);
  for (date.setHours(0, 0, 0, 0); date / 1000 < now + seconds; date.setHours(date.getHours() + hours)) {
    found.push(date / 1000);
  }
  return found;
}

function spans(lane, at) {
  const drawn = lane.spans.filter((span) => at(span.start) < 100).map((span) => {
    const left = Math.max(at(span.start), 0);
    const width = Math.max(Math.min(span.end == null ? 100 : at(span.end), 100) - left, 0);
    const title = `${KINDS[span.kind]}: ${span.label} ${period(span.start, span.end)}`;
    const place = width > 14 ? "inside" : left + width > 70 ? "before" : "after";
    return h(`span.span.${span.kind}.${TONES[lane.tone]}`, { title, style: { left: `${left}%`, width: `${width}%` } },
      span.label && h(`bdi.${place}`, null, span.label));
  });
  const [next] = lane.spans;
  return drawn.length ? drawn : h("span.beyond", null, `${next.label} ${period(next.start)} →`);
}
