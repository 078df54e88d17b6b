// Signs in, asks for a view every two seconds while the page can be seen, and draws it.

import { nodes, summary } from "./cards.js";
import { h, show } from "./dom.js";
import { cloud, faults, functions, rollouts, waiting } from "./lists.js";
import { count, dates } from "./parts.js";
import { timeline } from "./timeline.js";

const EVERY_MS = 2000;
const PATIENCE_MS = 15000;
const PANELS = { summary, nodes, timeline, faults, waiting, cloud, rollouts, functions };
const PAGED = ["nodes", "waiting", "timeline", "pools", "rentals", "faults", "rollouts", "functions"];
/** What the controller is asked. The other choices only change how its answer is drawn. */
const ASKED = ["q", "state", "model", ...PAGED];

const $ = (id) => document.getElementById(id);
const main = document.querySelector("main");
const clock = dates({ timeStyle: "medium" });
let choices, view, asking, timer;

/** The address's fragment holds the choices, so that a view can be linked to. A token is taken out of it. */
function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  if (given.get("token")) sessionStorage.setItem("token", given.get("token"));
  choices = Object.fromEntries([...ASKED, "open", "range"].map((key) => [key, given.get(key) ?? ""]));
  $("search").value = choices.q;
  writeAddress();
  refresh();
}

function encoded(keys) {
  return new URLSearchParams(keys.filter((key) => choices[key]).map((key) => [key, choices[key]])).toString();
}

function writeAddress() {
  const fragment = encoded(Object.keys(choices));
  history.replaceState(null, "", location.pathname + (fragment && `#${fragment}`));
}

function choose(change) {
  if ("q" in change) {
    for (const list of PAGED) choices[list] = 0;
    $("search").value = change.q;
  }
  Object.assign(choices, change);
  writeAddress();
  if (!ASKED.some((key) => key in change)) return draw();
  asking?.abort();
  clearTimeout(timer);
  timer = setTimeout(refresh, "q" in change ? 150 : 0);
}

async function refresh() {
  asking?.abort();
  clearTimeout(timer);
  const token = sessionStorage.getItem("token");
  if (!token) return signOut("");
  if (!/^[!-~]+$/.test(token)) return signOut("the token is not valid");
  const own = (asking = new AbortController());
  try {
    const reply = await fetch(`view?${encoded(ASKED)}`, {
      headers: { Authorization: `Bearer ${token}` },
      signal: AbortSignal.any([own.signal, AbortSignal.timeout(PATIENCE_MS)]),
    });
    if (reply.status === 401 || reply.status === 403) return signOut(await reply.text());
    if (!reply.ok) throw new Error(await reply.text());
    view = await reply.json();
    draw();
    report("");
  } catch (error) {
    if (own.signal.aborted) return;
    report(error.message.slice(0, 300));
  }
  timer = setTimeout(() => document.hidden || refresh(), EVERY_MS);
}

function draw() {
  setSignedIn(true);
  for (const [id, panel] of Object.entries(PANELS)) show($(id), panel(view, choices));
}

/** Old figures must never pass for new ones. */
function report(failure) {
  const since = view ? `What you see is from ${clock(view.now)}. ` : "";
  const alarms = failure ? [`${since}No new figures from the controller: ${failure}`] : [
    view.overbooked && `More runs than fits on ${count(view.overbooked, "card")}. Run moorage audit.`,
    view.stale.length && `The controller cannot watch ${view.stale.join(", ")}, so they may be out of date.`,
  ];
  show($("alarms"), alarms.filter(Boolean).map((text) => h("p.alarm", null, text)));
  main.classList.toggle("stale", Boolean(failure));
  $("pulse").className = failure ? "bad" : "good";
  $("pulse").textContent = failure ? "Not live" : "Live";
}

function setSignedIn(signedIn) {
  $("sign-in").hidden = signedIn;
  for (const element of [main, $("search"), $("sign-out")]) element.hidden = !signedIn;
}

function signOut(why) {
  asking?.abort();
  sessionStorage.removeItem("token");
  view = undefined;
  for (const id of [...Object.keys(PANELS), "alarms", "pulse"]) show($(id));
  $("refusal").textContent = why;
  setSignedIn(false);
}

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("token").value.trim());
  $("token").value = "";
  refresh();
});
$("sign-out").addEventListener("click", () => {
  clearTimeout(timer);
  signOut("");
});
$("search").addEventListener("input", (event) => choose({ q: event.target.value }));
main.addEventListener("click", (event) => {
  const button = event.target.closest("[data-choose]");
  if (button) choose(JSON.parse(button.dataset.choose));
});
document.addEventListener("visibilitychange", () => document.hidden || !$("sign-in").hidden || refresh());
window.addEventListener("hashchange", readAddress);
readAddress();
