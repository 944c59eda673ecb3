// Making elements, and showing them. Strings only ever become text nodes, so a peer's words cannot be markup.

const SVG_TAGS = new Set(["svg", "path", "line", "circle", "text"]);

/** Returns an element. Attributes and children that are null, undefined or false are left out. */
export function element(tag, attributes, ...children) {
  const made = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (isPresent(value)) made.setAttribute(name, value);
  }
  made.append(...children.flat().filter(isPresent));
  return made;
}

export const span = (className, ...children) => element("span", { class: className }, ...children);
export const div = (className, ...children) => element("div", { class: className }, ...children);
export const byId = (id) => document.getElementById(id);

/** Gives `parent` these children, changing only what differs, so that focus, selection and scrolling stay. */
export function show(parent, ...children) {
  patchChildren(parent, div(null, ...children));
}

function patchChildren(parent, model) {
  const wanted = [...model.childNodes];
  wanted.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (old.nodeName !== child.nodeName) old.replaceWith(child);
    else if (!old.isEqualNode(child)) patch(old, child);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function patch(old, model) {
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = model.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!model.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patchChildren(old, model);
}

function isPresent(value) {
  return value !== null && value !== undefined && value !== false;
}
