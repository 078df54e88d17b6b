// Builds and updates elements. A string only ever becomes a text node or an attribute's value.

const SVG = "http://www.w3.org/2000/svg";
const SVG_TAGS = ["svg", "path"];

export const byId = (id) => document.getElementById(id);

/**
 * `spec` is a tag and its classes, as "span.pill.bad". A false or empty child or attribute is left out.
 * The attribute `data-key` tells an element from its siblings for as long as it stands for the same thing.
 */
export function h(spec, attributes, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = SVG_TAGS.includes(tag)
    ? document.createElementNS(SVG, tag)
    : document.createElement(tag || "div");
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name === "style") {
      Object.assign(element.style, value);
    } else if (value !== false && value != null) {
      element.setAttribute(name, value);
    }
  }
  element.append(...present(children));
  return element;
}

function present(children) {
  return children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : document.createTextNode(child)));
}

/** Makes `parent` hold `children`, changing only what differs, so that focus and selection survive. */
export function show(parent, ...children) {
  const old = byIdentity(parent.childNodes);
  const wanted = byIdentity(present(children));
  for (const [identity, node] of old) {
    if (!wanted.has(identity)) node.remove();
  }
  let place = parent.firstChild;
  for (const [identity, next] of wanted) {
    const node = old.get(identity) ?? next;
    if (node === place) {
      place = place.nextSibling;
    } else {
      parent.insertBefore(node, place);
    }
    if (!node.isEqualNode(next)) update(node, next);
  }
}

/** A node with no key goes by its tag and first class. Those that are alike are counted in turn. */
function byIdentity(nodes) {
  const found = new Map();
  const seen = new Map();
  for (const node of nodes) {
    const kind = `${node.nodeName} ${node.dataset?.key ?? node.classList?.[0]}`;
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    found.set(`${seen.get(kind)} ${kind}`, node);
  }
  return found;
}

function update(old, next) {
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = next.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!next.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    // The content security policy forbids setting the style attribute, and allows its object model.
    if (name === "style") {
      old.style.cssText = value;
    } else {
      old.setAttribute(name, value);
    }
  }
  show(old, ...next.childNodes);
}

/** An element that `change` moves gets the focus back. If it has gone, its panel does. */
export function keepingFocus(change) {
  const focused = document.activeElement;
  const panel = focused.closest("section");
  change();
  if (!panel || document.activeElement === focused) return;
  const shownPanel = panel.hasChildNodes() ? panel : byId("summary");
  (focused.isConnected ? focused : shownPanel).focus({ preventScroll: true });
}
