// Why one pod waits, as `moorage explain` says it.
// That costs the controller more than a view does, so it is asked for less often.

import { ask } from "./api.js";
import { h } from "./dom.js";
import { capital, count, moment, number } from "./formats.js";

const EVERY_MS = 10000;

/** The latest request: its `pod`, its time and, once they are known, its `reply` or its `failure`. */
let latest;
let request;

export function forgetExplanation() {
  request?.abort();
  latest = undefined;
}

/** Asks again if another row is open, or the answer is old. Resolves to whether there is news to draw. */
export async function refreshExplanation({ why: pod, team, namespace }) {
  const isSamePod = latest?.pod === pod;
  if (isSamePod && performance.now() < latest.askedAt + EVERY_MS) return false;
  const reply = isSamePod ? latest.reply : undefined;
  forgetExplanation();
  if (!pod) return false;

  const own = { pod, reply, askedAt: performance.now() };
  latest = own;
  request = new AbortController();
  try {
    own.reply = await ask("explanation", { pod, team, namespace }, request.signal);
  } catch (error) {
    own.failure = error.message;
  }
  return latest === own;
}

export function explanation(pod) {
  const known = latest?.pod === pod ? latest : {};
  if (known.failure) return h("p.explanation", null, `There is no explanation now: ${known.failure}`);
  if (!known.reply) return h("p.explanation", null, "Asking the scheduler…");

  const { explanation: answer, groupSizes } = known.reply;
  const entry = (term, ...content) => [h("dt", null, term), h("dd", null, content)];
  const paragraph = (text) => h("p", null, text);
  return h("dl.explanation", null,
    answer.asked && entry("Asked for", capital(answer.asked)),
    entry("Why it waits", [answer.summary, ...answer.notes].map(paragraph)),
    answer.refused.length > 0 && entry("What to change", changes(answer.refused, groupSizes)),
    entry("When it starts", start(answer)));
}

function changes(groups, sizes) {
  const leftOut = sizes.length - groups.length;
  const items = groups.map((group, index) =>
    h("li", null,
      h("p.where", null, where(group, sizes[index])),
      group.obstacles.map(({ problem, fix }) =>
        h("p", null, h("span.detail", null, `${capital(problem)}. `), `To fit: ${fix}`))));
  const more = leftOut > 0 && h("p.detail", null, `And ${count(leftOut, "more group")} of nodes.`);
  return [h("ul", null, items), more];
}

function where(group, size) {
  const others = group.nodes.filter((node) => node !== group.closest).slice(0, 3);
  const more = size - 1 - others.length;
  if (!others.length) return `On ${group.closest}`;
  const likewise = `On ${group.closest}, and likewise ${others.join(", ")}`;
  return more > 0 ? `${likewise} and ${number(more)} more` : likewise;
}

function start(answer) {
  if (!answer.start) return "No time is known: no deadline or booking says when there will be room.";
  return `By ${moment(Date.parse(answer.start) / 1000)}, your time.`;
}
