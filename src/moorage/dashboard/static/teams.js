// The quota tree, and the head of one team's view. Amounts are in hundredths of a card.

import { h } from "./dom.js";
import { capital, cards, count, listed, number } from "./formats.js";
import { bar, choice, detail, empty, figure, heading, name, pager, strong, top } from "./parts.js";
import { partOf } from "./states.js";
import { amount } from "./summary.js";

const INDENT_PX = 14;

export function team(view) {
  const own = view.teams.own;
  if (!own) return null;
  const tile = (label, value, meaning) =>
    h(".tile", null, h("span.label", null, label), value, h("small", null, meaning));
  const inCards = (hundredths) => amount(hundredths / 100, "card");
  const hasQuotas = own.share != null;
  const back = choice(".plain", { team: "", namespace: "" }, null, "Show the whole fleet");
  return [
    heading(["Team ", name(own.name)], namespaces(own), view.isAdministrator && back),
    h(".tiles", null,
      tile("Holds", inCards(own.held), "its pods and idle bookings"),
      hasQuotas && tile("Quota", inCards(own.quota), quotaModels(own) || "owed on demand"),
      hasQuotas && tile("Borrows", inCards(own.borrowed), "above its quota"),
      hasQuotas && tile("Fair share", inCards(own.share), "at the present demand"),
      own.limit != null && tile("Limit", inCards(own.limit), "the most that it may hold"),
      tile("Waiting", amount(own.waitingPods, "pod"), `and ${number(view.waiting.others)} of other teams`)),
  ];
}

export function teams(view, choices) {
  const page = view.teams.page;
  const scale = Math.max(...page.rows.map((row) => Math.max(row.held, row.quota)), 1);
  const items = page.rows.map((row) => {
    const style = { marginLeft: `${row.level * INDENT_PX}px` };
    return h("li", { "data-key": row.name, style }, teamRow(view, row, scale));
  });
  const legend = [key("used", "inside quota"), key("lent", "borrowed"), key("free", "quota unused")];
  const hasQuotas = page.rows.some((row) => row.share != null);
  return [
    heading(hasQuotas ? "Teams and quotas" : "Teams", "", pager("teams", page)),
    page.total ? h("ul.rows", null, items) : empty(view, choices, [], "There is no team."),
    hasQuotas && h("p.legend", null, legend),
    view.team && detail(`All teams' pods together hold ${cards(heldByPods(view))}.`),
  ];
}

const key = (colour, text) => h(`span.${colour}`, null, h("i.swatch"), text);
const heldByPods = (view) => partOf(view.cards, "used") + partOf(view.cards, "lent");
const quotaModels = (row) => row.models.map(([model, part]) => `${number(part / 100)} ${model}`).join(", ");

function namespaces(row) {
  const names = row.namespaces;
  return names.length > 0 && `${names.length === 1 ? "namespace" : "namespaces"} ${names.join(", ")}`;
}

function teamRow(view, row, scale) {
  const canOpen = view.isAdministrator && row.name !== view.team;
  const title = canOpen ? choice(".plain", { team: row.name, q: "" }, null, name(row.name)) : name(row.name);
  const ofQuota = row.quota > 0 && `, quota ${number(row.quota / 100)}`;
  const inside = row.held - row.borrowed;
  const unused = Math.max(row.quota - inside, 0);
  return [
    top(title, figure("holds ", strong(cards(row.held)), ofQuota)),
    bar([["used", inside], ["lent", row.borrowed], ["free", unused], ["none", scale - row.held - unused]]),
    detail(capital(listed([
      row.models.length > 0 && `quota of ${quotaModels(row)}`,
      row.borrowed > 0 && `borrows ${cards(row.borrowed)}`,
      row.share != null && `fair share ${cards(row.share)}`,
      row.limit != null && `limit ${cards(row.limit)}`,
      row.waitingPods > 0 && `${count(row.waitingPods, "pod")} waiting`,
    ], " · "))),
    row.problem && h("p.detail.problem", null, capital(row.problem)),
  ];
}
