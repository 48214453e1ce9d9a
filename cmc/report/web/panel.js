// What the side panel says of the whole model, or of one node. `change` alters the page's state.

const LISTED_EDGES = 12;

const table = (headings, rows) =>
  html("table", {}, html("tr", {}, headings.map(text => html("th", {}, text))),
    rows.map(row => html("tr", {}, row.map(cell => html("td", {}, cell)))));
const section = (title, ...parts) => html("section", {}, html("h3", {}, title), parts);
const quiet = text => html("p", { class: "quiet" }, text);
const folded = (title, ...parts) => html("details", {}, html("summary", {}, title), parts);
const bounded = (value, interval, show = signed) =>
  [show(value), interval && html("small", {}, ` [${interval.map(show).join(", ")}]`)];
const tokenList = tokens => html("span", { class: "tokens" }, tokens.map(text => html("span", { class: "token" }, visible(text))));

function link(name, change) {
  return html("button", { class: "link", click: () => change({ node: NAMED.get(name) }) }, name);
}

function formatEdgeScore({ score, margin }) {
  return bounded(score, margin !== undefined && [score - margin, score + margin]);
}

function buildEdgeDetails(edge, change) {
  return html("section", { id: "edge-details" },
    html("h3", {}, "Selected edge"),
    html("p", {}, link(edge.from.name, change), " → ", link(edge.to.name, change), edge.port && ` (${edge.port})`,
      `, rank ${whole(edge.rank + 1)}, scores `, formatEdgeScore(edge), "."));
}

function overview(change) {
  const components = Object.keys(DATA.components).length ? Object.keys(DATA.components) : Object.keys(DATA.scores).slice(0, 20);
  const direct = component => (component ? signed(component.direct) : "");
  return [
    html("h2", {}, "The circuit"),
    quiet("Click a node or an edge. Nodes in bold are explained. Brackets hold 95% intervals."),
    DATA.lens.length > 0 && section("Where the two runs part", html("p", {}, DATA.parting), lensChart()),
    section("Top components", table(["", `${DATA.rankedBy} score`, "to logits"],
      components.map(name => [link(name, change), bounded(...DATA.scores[name]), direct(DATA.components[name])])),
      quiet("“To logits” is the score of a component's edge to logits. Its other outgoing edges go to later components.")),
    section("How it was found", DATA.notes.map(note => html("p", {}, note))),
    section("Keys", quiet("/ finds a node, and Escape clears it. In the graph, arrows move between nodes, Enter " +
      "selects, Shift with an arrow pans, + and − zoom, and 0 fits.")),
  ];
}

function lensChart() {
  const gaps = DATA.lens.map(layer => layer.gap), ends = gaps.flatMap(([gap, interval]) => interval ?? gap);
  const low = Math.min(0, ...ends), high = Math.max(0, ...ends);
  const x = layer => 56 + (360 * layer) / DATA.layers, y = value => 100 - (90 * (value - low)) / (high - low || 1);
  const line = values => values.map((value, layer) => `${x(layer)},${y(value)}`);
  const band = side => line(gaps.map(([gap, interval]) => interval?.[side] ?? gap));
  const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor, "font-size": 11, fill: "#555" }, text);
  return svg("svg", { viewBox: "0 0 430 135", role: "img", "aria-label": "The gap by layer" },
    svg("polygon", { points: [...band(0), ...band(1).reverse()].join(" "), fill: "#ddd" }),
    svg("path", { d: `M${x(0)} ${y(0)}H${x(DATA.layers)}`, stroke: "#999" }),
    svg("polyline", { points: line(gaps.map(([gap]) => gap)).join(" "), fill: "none", stroke: "#1c1c1c", "stroke-width": 2 }),
    [low, high].map(value => label(50, y(value) + 4, "end", signed(value))),
    [0, 1, 2, 3, 4].map(n => Math.round((n * DATA.layers) / 4)).map(layer => label(x(layer), 116, "middle", layer)),
    label(236, 131, "middle", "Clean less corrupt, after this many layers"));
}

function details(state, change) {
  const { name } = state.node, own = DATA.components[name];
  const score = DATA.scores[name], rank = Object.keys(DATA.scores).indexOf(name) + 1;
  return [
    html("h2", {}, name, " ", html("small", {}, html("button", { class: "link", click: () => change({ node: undefined }) }, "overview"))),
    score && html("p", {}, `Rank ${rank}. Its ${DATA.rankedBy} edges score `, bounded(...score), ` on ${DATA.metric}.`),
    own ? explained(own, state, change) : score && quiet(`Not explained. To add it: cmc explain RUN --component ${name}`),
    edgeTable("Edges in", "to", "from", state, change),
    edgeTable("Edges out", "from", "to", state, change),
  ];
}

function explained(own, state, change) {
  const said = heading => html("p", {}, own.lines[heading]);
  const share = ([value, interval]) =>
    html("div", { class: "share", style: `background:${tint(GREEN, value)}` }, bounded(value, interval, percent));
  const attention = rows => table(["to", "clean", "corrupt"], rows.map(row => [row.to, share(row.clean), share(row.corrupt)]));
  const pairs = list => list.map(each => [signed(each.score), visible(each.text)]);
  return [
    own.attends && section("Attends",
      html("p", {}, `From: ${own.query}, where it scores most in ${percent(own.query_share)} of the pairs.`), attention(own.attends.filter(row => row.clean[0] + row.corrupt[0] >= 0.02)),
      folded("By position from the end", attention(own.attends_by_position))),
    own.neurons && section("Neurons", said("Neurons"),
      folded("The top neurons", table(["neuron", "score"], own.neurons.map(each => [each.index, signed(each.score)])))),
    section("Writes (clean less corrupt, at the last token)", said("Writes")),
    section("Reads", said("Reads")),
    onExample(own.name, state, change),
    section("Pairs on which it scores highest and lowest",
      table(["score", "[clean → corrupt]"], [...pairs(own.highest), ...pairs(own.lowest).reverse()])),
  ];
}

function onExample(name, state, change) {
  const example = DATA.examples[state.example], own = example.components[name], slots = example.roles.length;
  const query = state.query in own.attention ? state.query : own.query;
  const scoreAt = slot => own.scores[slot - slots + own.scores.length] ?? 0, most = Math.max(...own.scores.map(Math.abs)) || 1;

  const row = (side, colour, title, canChoose) => html("div", { class: "tokens" }, example.tokens[side].map((token, slot) => {
    if (token === null && canChoose) return null;
    const text = token ?? `(${example.tokens[1][slot]})`; // only the corrupt prompt has this slot, which still has a score
    const looks = {
      class: text === example.tokens[1 - side][slot] ? "token" : "token differs",
      style: `background:${colour(slot)}`,
      title: `${example.roles[slot]}: ${title(slot)}`,
    };
    if (!canChoose || !(slot in own.attention)) return html("span", looks, visible(text));
    const choosing = { id: `query-${side}-${slot}`, "aria-pressed": slot === query, click: () => change({ query: slot }) };
    return html("button", { ...looks, ...choosing }, visible(text));
  }));
  const attention = side => {
    const weight = slot => own.attention[query][side][slot] ?? 0;
    return row(side, slot => tint(GREEN, Math.sqrt(weight(slot) / 100)), slot => (weight(slot) ? `${weight(slot)}%` : "under 2%"), true);
  };
  const choice = html("select", { id: "example", "aria-label": "Example pair", change: event => change({ example: +event.target.value, query: undefined }) },
    DATA.examples.map((each, index) => html("option", { value: index }, visible(each.text))));
  choice.value = state.example;
  return section("On an example pair", choice,
    quiet(`The metric is ${signed(example.clean)} clean and ${signed(example.corrupt)} corrupt. Underlined tokens differ.`),
    query !== null && [
      html("p", {}, "Attention from the outlined token, on the clean prompt. Click a late token to attend from it."), attention(0),
      html("p", {}, "The same on the corrupt prompt"), attention(1),
    ],
    html("p", {}, `Its score at each token, ${signed(own.scores.reduce((sum, each) => sum + each))} in all.`,
      example.tokens[0].includes(null) && " Those in brackets are only the corrupt prompt's."),
    row(0, slot => tint(bySign(scoreAt(slot)), Math.sqrt(Math.abs(scoreAt(slot)) / most)), slot => signed(scoreAt(slot))),
    own.promotes.length > 0 && table([], [["Promotes", tokenList(own.promotes)], ["Suppresses", tokenList(own.suppresses)]]));
}

function edgeTable(title, near, far, state, change) {
  const edges = EDGES.slice(0, state.edges).filter(edge => edge[near] === state.node);
  const listed = few => table([far, "input", "score", "rank"], few.map(edge => [
    link(edge[far].name, change), edge.port,
    formatEdgeScore(edge), whole(edge.rank + 1),
  ]));
  return edges.length > 0 && section(`${title}: ${whole(edges.length)} of those drawn`, listed(edges.slice(0, LISTED_EDGES)),
    edges.length > LISTED_EDGES && folded("The rest", listed(edges.slice(LISTED_EDGES))));
}
