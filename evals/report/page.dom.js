// What the parts of the page share. Text from a run or from the address reaches the page only as text nodes.
const blobs = document.querySelectorAll('script[type="application/gzip"]');
const byId = (id) => document.getElementById(id);

function unpack(number) {
  const text = atob(blobs[number].textContent);
  const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}
const html = (tag, kind, ...children) => fill(document.createElement(tag), kind ? { class: kind } : {}, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const fixed = (value) => (value == null ? "-" : value.toFixed(3));
const hasModifier = (event) => event.ctrlKey || event.metaKey || event.altKey || event.shiftKey;

// The address holds all that the reader has chosen, and the page is drawn from it.
const address = () => new URLSearchParams(location.hash.slice(1));

/** Each change is a value, a list of values, or null to remove the key. `replace` adds no entry to the history. */
function go(changes, replace = false) {
  const next = address();
  for (const [name, value] of Object.entries(changes)) {
    next.delete(name);
    for (const item of [value ?? []].flat()) next.append(name, item);
  }
  if (String(next) === String(address())) return;
  history[replace ? "replaceState" : "pushState"](null, "", `#${next}`);
  dispatchEvent(new Event("hashchange"));
}
