// Builds and updates elements. A string only ever becomes a text node or an attribute's value.

/** `spec` is a tag and its classes, as "span.pill.bad". A false or empty child or attribute is left out. */
export function h(spec, attributes, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag || "div");
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name === "style") Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child || child === 0);
}

/** Makes `parent` hold `children`, changing only what differs, so that focus and selection survive. */
export function show(parent, ...children) {
  const wanted = present(children);
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((next, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(next);
    else if (old.nodeName !== next.nodeName) old.replaceWith(next);
    else if (old.nodeType === Node.TEXT_NODE) {
      if (old.data !== next.data) old.data = next.data;
    } else if (!old.isEqualNode(next)) update(old, next);
  });
}

function update(old, next) {
  for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of next.attributes) {
    // The content security policy forbids setting the style attribute, and allows its object model.
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  show(old, ...next.childNodes);
}
