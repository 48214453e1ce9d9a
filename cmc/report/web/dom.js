"use strict";
// The run's data, and helpers that build elements. Text only ever enters the page as a text node or an attribute.

const DATA = JSON.parse(document.getElementById("data").textContent);
const RED = "#D55E00", BLUE = "#0072B2", GREEN = "#009E73"; // Okabe and Ito's colour-blind safe palette
const $ = id => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter(child => child || child === 0));
  return element;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const whole = number => number.toLocaleString("en");
const signed = number => (number < 0 ? "−" : "+") + Number(Math.abs(number).toPrecision(3));
const percent = share => `${Math.round(100 * share)}%`;
const bySign = number => (number < 0 ? BLUE : RED);

/** The colour mixed with white, so that black text stays readable on it. */
function tint(colour, share) {
  const channel = at => Math.round(255 + 0.75 * Math.min(1, share) * (parseInt(colour.slice(at, at + 2), 16) - 255));
  return `rgb(${[1, 3, 5].map(channel)})`;
}

/** With new lines and invisible characters spelled out. */
const visible = text =>
  text.replaceAll("\n", "↵").replace(/\p{C}/gu, character => `\\u{${character.codePointAt(0).toString(16)}}`);

function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  html("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

// Nodes are in running order, and edges by rank. An edge is stored as its index in the [sources, destinations] matrix.
const NODES = [{ name: "input", layer: -1 }], INPUTS = [];
for (let layer = 0; layer < DATA.layers; layer++) {
  const heads = Array.from({ length: DATA.heads }, (_, head) => ({ name: `a${layer}.h${head}`, layer, head }));
  const mlp = { name: `m${layer}`, layer, isMlp: true };
  NODES.push(...heads, mlp);
  INPUTS.push(...[..."qkv"].flatMap(port => heads.map(to => ({ to, port }))), { to: mlp, port: "" });
}
NODES.push({ name: "logits", layer: DATA.layers });
INPUTS.push({ to: NODES.at(-1), port: "" });
const NAMED = new Map(NODES.map(node => [node.name, node]));
const EDGES = DATA.edges.map((index, rank) => ({
  from: NODES[Math.floor(index / INPUTS.length)],
  ...INPUTS[index % INPUTS.length],
  rank,
  score: DATA.estimates[rank],
  margin: DATA.margins?.[rank],
}));
const edgeName = ({ from, to, port }) => `${from.name}->${to.name}${port && `<${port}>`}`;
