// The page's state, which the address keeps, and its controls.

const state = {};
const graph = new Graph($("graph"), change);
const viewHistory = new ViewHistory();

/** Applies `changes` to the state and adds a history entry. See `ViewHistory.record` for `mergeKey`. */
function change(changes, mergeKey) {
  updateState(changes);
  viewHistory.record(formatFragment(), mergeKey);
}

function updateState(changes) {
  const redraws = ["edges", "node", "edge"].some(key => key in changes), focused = document.activeElement.id;
  if ("node" in changes) changes = { query: undefined, edge: undefined, ...changes };
  Object.assign(state, changes);
  state.edges = Math.max(1, Math.min(EDGES.length, Math.round(state.edges) || DATA.first));
  if (state.edge?.rank >= state.edges) state.edge = undefined;
  if (redraws) {
    showSize();
    graph.draw(state.edges, state.node, state.edge);
  }
  const hadFocus = $("panel").contains(document.activeElement);
  $("panel").replaceChildren(html("div", {}, state.edge && buildEdgeDetails(state.edge, change), state.node ? details(state, change) : overview(change)));
  if (hadFocus) ($(focused) ?? $("panel")).focus();
  if ("node" in changes || "edge" in changes) $("panel").scrollTop = 0;
  if (changes.node) graph.reveal(changes.node);
}

function showSize() {
  $("count").value = state.edges;
  $("slider").value = Math.log(state.edges);
  $("slider").setAttribute("aria-valuetext", `${state.edges} edges`);
  for (const button of $("sizes").children) button.setAttribute("aria-pressed", +button.value === state.edges);
  const size = DATA.sizes.find(each => each.k === state.edges), drawn = `The ${DATA.order} ${whole(state.edges)} edges.`;
  $("measured").textContent = size
    ? `${drawn} Faithfulness ${size.faithfulness}, r ${size.r}, ${DATA.measured}. Random edges: ${size.random}.`
    : `${drawn} Faithfulness was not measured at this size.`;
}

function formatFragment() {
  const parameters = { ...state, node: state.node?.name, edge: state.edge && edgeName(state.edge) };
  return `#${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value !== undefined))}`;
}

function readAddress() {
  const kept = new URLSearchParams(location.hash.slice(1)), number = name => (kept.has(name) ? +kept.get(name) : undefined);
  const example = DATA.examples[number("example")] ? number("example") : 0;
  const edge = EDGES.find(candidate => edgeName(candidate) === kept.get("edge"));
  updateState({ edges: number("edges"), node: NAMED.get(kept.get("node")), edge, example, query: number("query") });
  viewHistory.reset(formatFragment());
}

/** Dragging the slider stops at each validated size. */
function slide(event) {
  const at = +event.target.value, near = DATA.sizes.find(size => Math.abs(Math.log(size.k) - at) < 0.1);
  change({ edges: near?.k ?? Math.exp(at) }, "size");
}

/** An arrow key changes the size by a tenth, and stops at the first validated size that it would pass. */
function stepSlider(event) {
  const sign = { ArrowRight: 1, ArrowUp: 1, ArrowLeft: -1, ArrowDown: -1 }[event.key];
  if (!sign) return;
  event.preventDefault();
  const distances = DATA.sizes.map(size => sign * (size.k - state.edges)).filter(distance => distance > 0);
  const step = Math.min(Math.ceil(state.edges / 10), ...distances);
  change({ edges: Math.max(1, state.edges + sign * step) }, "size");
}

/** Takes 9.9 for a9.h9, as papers write it. */
function search(event) {
  const name = event.target.value.trim().toLowerCase().replace(/^(\d+)\.(\d+)$/, "a$1.h$2"), node = NAMED.get(name);
  event.target.setCustomValidity(node || !name ? "" : `No such node. They run from a0.h0 to m${DATA.layers - 1}.`);
  node ? change({ node }) : event.target.reportValidity();
}

const edgeFile = () => EDGES.slice(0, state.edges).map(edge => `${edgeName(edge)}\n`).join("");

fill($("names"), {}, NODES.map(node => html("option", { value: node.name })));
fill($("sizes"), {}, [DATA.sizes.length > 0 && "Faithfulness at", DATA.sizes.map(size =>
  html("button", { value: size.k, title: `Faithfulness ${size.faithfulness}`, click: () => change({ edges: size.k }) },
    `${whole(size.k)}: ${size.faithfulness.split(" ")[0]}`))]);
fill($("slider"), { max: Math.ceil(100 * Math.log(EDGES.length)) / 100, input: slide, keydown: stepSlider }, []);
fill($("count"), { max: EDGES.length, change: event => change({ edges: +event.target.value }, "size") }, []);
// Enter fires no `change` event if the text is that of the previous search.
fill($("search"), { change: search, keydown: event => event.key === "Enter" && search(event) }, []);
$("fit").onclick = () => graph.fit();
$("save-svg").onclick = () => download(`circuit-${state.edges}.svg`, "image/svg+xml", graph.asFile());
$("save-edges").onclick = () => download(`circuit-${state.edges}.txt`, "text/plain", edgeFile());
addEventListener("keydown", event => {
  if (event.key === "Escape") change({ node: undefined });
  if (event.key === "/" && event.target !== $("search")) {
    event.preventDefault();
    $("search").select();
  }
});
addEventListener("hashchange", readAddress);
readAddress();
new ResizeObserver(() => graph.draw(state.edges, state.node, state.edge)).observe($("graph").parentElement);
