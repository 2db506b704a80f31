export const byId = (id) => document.getElementById(id);

/** An element. Strings among its children become text nodes, so nothing typed or received is ever read as markup. */
export function el(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

/** Show a message in a node, or hide the node if there is none. */
export function say(node, message = "") {
  if (node.textContent !== message) node.textContent = message; // or a screen reader would repeat it
  node.hidden = !message;
}

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
