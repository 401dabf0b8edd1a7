// Elements, scales and axes. Text enters the page only as text nodes, never as markup.

const SIDE_COLOURS = ["#0e7490", "#b83280"];
const BAD = "#b3261e";
const INK = "#1c2430";

const find = (selector) => document.querySelector(selector);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function put(parent, ...children) {
  parent.replaceChildren();
  filled(parent, {}, children);
}

const text = (x, y, words, anchor = "start", more = {}) => svg("text", { x, y, "text-anchor": anchor, ...more }, words);
const line = (x1, y1, x2, y2, more) => svg("line", { x1, y1, x2, y2, ...more });
const box = (x, y, width, height, more) => svg("rect", { x, y, width: Math.max(width, 0), height, ...more });
const empty = (words) => html("p", { class: "empty" }, words);
const columns = (cells) => html("div", { class: "columns" }, cells.map((cell) => html("div", {}, cell)));
const columnWidth = (parent, count) => Math.floor((parent.clientWidth - 24 * (count - 1)) / count);

const most = (values, floor = -Infinity) => values.reduce((a, b) => Math.max(a, b), floor);
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const shorten = (words, length) => (words.length > length ? `${words.slice(0, length - 1)}…` : words);

const formats = [];
function number(value, digits = 0) {
  formats[digits] ??= new Intl.NumberFormat("en-US", { maximumFractionDigits: digits });
  return formats[digits].format(value);
}
const rounded = (value) => number(value, value < 1 ? 3 : value < 100 ? 2 : value < 1000 ? 1 : 0);
const duration = (ms) => (ms < 10000 ? `${rounded(ms)} ms` : `${rounded(ms / 1000)} s`);
const compact = (n) => (n >= 1e6 ? `${number(n / 1e6, 2)}M` : n >= 1e3 ? `${number(n / 1e3, 2)}k` : number(n, 2));

function scale(low, high, from, to) {
  const span = high - low || 1;
  const map = (value) => from + ((value - low) / span) * (to - from);
  return Object.assign(map, { low, high, from, to, back: (pixel) => low + ((pixel - from) / (to - from)) * span });
}

function ticks(low, high, count, smallest = 1e-6) {
  const rough = Math.max((high - low) / Math.max(count, 1), smallest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, i) => (first + i) * step);
}

function timeAxis(x, top, bottom, title) {
  const [unit, size] = x.high >= 10000 ? ["s", 1000] : ["ms", 1];
  return [
    ticks(x.low, x.high, (x.to - x.from) / 70).map((t) => [
      line(x(t), top, x(t), bottom + 3, { class: "grid" }),
      text(x(t), bottom + 14, number(t / size, 6), "middle"),
    ]),
    text((x.from + x.to) / 2, bottom + 28, `${title} (${unit})`, "middle"),
  ];
}

function countAxis(y, left, right, title) {
  return [
    ticks(0, y.high, 4, 1).map((value) => [
      line(left, y(value), right, y(value), { class: "grid" }),
      text(left - 6, y(value) + 4, compact(value), "end"),
    ]),
    text(0, 0, title, "middle", { transform: `translate(10 ${(y.from + y.to) / 2}) rotate(-90)` }),
  ];
}

function legendEntry({ label, fill, stroke, dash = "", hint = "" }) {
  const mark = fill ? box(0, 0, 14, 11, { fill, rx: 2 }) : line(0, 6, 14, 6, { stroke, "stroke-width": 2, "stroke-dasharray": dash });
  return html("span", { title: hint }, svg("svg", { width: 14, height: 11 }, mark), label);
}
const legend = (entries) => html("div", { class: "legend" }, entries.map(legendEntry));

// Attributes that show `words(event)` beside the pointer.
function hover(words) {
  const tip = find("#tip");
  return {
    pointermove(event) {
      tip.textContent = words(event);
      tip.hidden = !tip.textContent;
      const left = event.clientX + 14;
      tip.style.left = "0";
      tip.style.left = `${left + tip.offsetWidth > innerWidth - 20 ? Math.max(0, left - 28 - tip.offsetWidth) : left}px`;
      tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 6)}px`;
    },
    pointerleave: () => (tip.hidden = true),
  };
}
