// Bookings and maintenance on one axis, in the viewer's time zone.

import { h } from "./dom.js";
import { capital, dates, listed, period } from "./formats.js";
import { TONES, detail, empty, heading, name, opener, pager, pill, switcher, top } from "./parts.js";

const HOUR = 3600;
const RANGES = {
  day: { seconds: 24 * HOUR, tickHours: 4, label: dates({ hour: "2-digit", minute: "2-digit" }) },
  week: { seconds: 168 * HOUR, tickHours: 24, label: dates({ weekday: "short", day: "numeric" }) },
  month: { seconds: 720 * HOUR, tickHours: 120, label: dates({ month: "short", day: "numeric" }) },
};
const KINDS = { booked: "Booked", planned: "Not promised", window: "Maintenance window", turn: "Under way" };
/** Places on the axis are in percent. */
const NOW_AT = 6;
const FIRST_TICK_AT = 11;
const LAST_TICK_AT = 97;

export function timeline(view, choices) {
  const lanes = view.boards.timeline;
  const chosen = choices.range || "week";
  const options = Object.keys(RANGES).map((range) => (
    { label: capital(range), change: { range }, isChosen: range === chosen }
  ));
  const tools = [pager("timeline", lanes), switcher("How far ahead", options)];
  const head = heading("Bookings and maintenance", "", tools);
  if (!lanes.total) {
    const nothing = "Nothing is booked, and no maintenance is due.";
    return [head, empty(view, choices, ["commitments", "maintenance"], nothing)];
  }

  const range = RANGES[chosen];
  const at = (seconds) => NOW_AT + Math.round(((seconds - view.now) / range.seconds) * 1000) / 10;
  const placed = (spec, seconds, text) => h(spec, { style: { left: `${at(seconds)}%` } }, text);
  const hasRoom = (tick) => at(tick) > FIRST_TICK_AT && at(tick) < LAST_TICK_AT;
  const ticks = roundTimes(view.now, range).filter(hasRoom);
  const labels = [
    placed("span.now", view.now, "now"),
    ticks.map((tick) => placed("span", tick, range.label(tick))),
  ];
  const items = lanes.rows.map((lane) => {
    const grid = [ticks.map((tick) => placed("i.tick", tick)), placed("i.tick.now", view.now)];
    const spans = lane.spans.filter((span) => at(span.start) < 100).map((span) => spanBar(lane, span, at));
    return h("li.lane", { "data-key": lane.name },
      about(lane),
      h(".when", null, h(".track", null, grid, spans), times(lane, choices)),
      isInTrouble(lane) && h("p.detail.across", null, lane.detail));
  });
  return [head, h(".lane.axis", null, h(""), h(".track", null, labels)), h("ul.lanes", null, items)];
}

/** Round local times. Hours are added on the wall clock, so ticks stay round when the clocks change. */
function roundTimes(now, { seconds, tickHours }) {
  const found = [];
  const date = new Date(now * 1000);
  date.setHours(0, 0, 0, 0);
  while (date / 1000 < now + seconds) {
    found.push(date / 1000);
    date.setHours(date.getHours() + tickHours);
  }
  return found;
}

/** Its detail is then a long message, which gets the whole width. */
const isInTrouble = (lane) => Boolean(lane.warning) || TONES[lane.tone] === "bad";

function about(lane) {
  const warning = lane.warning && h("span.pill.warm", null, lane.warning);
  return h(".about", null,
    top(name(lane.name), pill(lane), warning),
    !isInTrouble(lane) && detail(lane.detail));
}

function spanBar(lane, span, at) {
  const left = Math.max(at(span.start), 0);
  const right = span.end == null ? 100 : Math.min(at(span.end), 100);
  const style = { left: `${left}%`, width: `${Math.max(right - left, 0)}%` };
  return h(`span.span.${span.kind}.${TONES[lane.tone]}`, { style, title: inWords(span) });
}

/** The bars again as text: the first, or all of them while the lane is open. */
function times(lane, choices) {
  const [first, ...rest] = lane.spans;
  const more = rest.length > 0 && opener(".plain", choices, "lane", lane.name, `and ${rest.length} more`);
  return [
    h("p.detail", null, inWords(first), " ", more),
    choices.lane === lane.name && rest.map((span) => detail(inWords(span))),
  ];
}

function inWords(span) {
  return `${KINDS[span.kind]}: ${listed([span.label, period(span.start, span.end)])}`;
}
