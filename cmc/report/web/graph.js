// The circuit as a graph by layer. Its looks are all attributes, so that the saved SVG needs no style sheet.

const WIDTH = 50, HEIGHT = 17;
const PORTS = { q: -17, k: 0, v: 17, "": 0 }, DASHES = { q: "9 3", k: "3 3", v: "none", "": "none" };
const WEIGHTS = 8; // edges that look alike share one path, which keeps thousands of them quick
const MAX_DETAILED_EDGES = 500; // with more, corners are not rounded, and weak edges are solid hairlines
const CLICK_RADIUS = 5; // in screen pixels, around an edge
const STRONGEST = EDGES.reduce((most, edge) => Math.max(most, Math.abs(edge.score)), 0) || 1;
const TOP_SCORE = Math.max(...Object.values(DATA.scores).map(([score]) => Math.abs(score))) || 1;

const getNodeFill = score => tint(bySign(score), Math.sqrt(Math.abs(score) / TOP_SCORE));
const getEdgeWeight = edge => Math.round(WEIGHTS * Math.sqrt(Math.abs(edge.score) / STRONGEST));
/** In screen pixels. Zooming in past `scale` 1 separates the edges and does not widen them. */
const getEdgeWidth = (weight, scale) => 0.7 * weight * Math.min(1, scale);

class Graph {
  /** `select` receives the `node` and `edge` of the page's state that a click or a key changes. */
  constructor(root, select) {
    Object.assign(this, { root, select, scene: svg("g"), legend: svg("g", { class: "legend" }), places: new Map() });
    fill(root, { "font-family": "sans-serif", "font-size": 11, "text-rendering": "geometricPrecision" }, [this.scene, this.legend]);
    this.listen();
  }

  /** The first `count` edges. Those of the selected node stand out, and `selectedEdge` is black. */
  draw(count, selected, selectedEdge) {
    this.drawLegend(); // its height determines the layout
    const edges = EDGES.slice(0, count), focused = this.focused();
    const used = new Set([NODES[0], NODES.at(-1), selected, ...edges.flatMap(edge => [edge.from, edge.to])]);
    const nodes = NODES.filter(node => used.has(node)), labels = this.place(nodes);
    const own = edges.filter(edge => edge.from === selected || edge.to === selected);
    this.hitTestOrder = [own, edges];
    this.isDetailed = edges.length <= MAX_DETAILED_EDGES;
    const near = new Set([selected, selectedEdge?.from, selectedEdge?.to, ...own.flatMap(edge => [edge.from, edge.to])]);
    this.scene.replaceChildren(
      ...labels,
      this.paths(edges, selected ? 0.13 : 1),
      this.paths(own, 1.6),
      ...(selectedEdge ? [this.buildEdgeHighlight(selectedEdge)] : []),
      ...nodes.map(node => this.node(node, node === selected, !selected || near.has(node))),
    );
    if (focused) this.focus(focused);
    if (!this.isMoved) this.fit();
    this.updateEdgeWidths();
  }

  /** A row for each layer that has a node, from the bottom up. Returns the rows' labels. */
  place(nodes) {
    const { width, height } = this.frame(), layers = [...new Set(nodes.map(node => node.layer))];
    const column = Math.max(WIDTH + 2 * CLEARANCE + 2, Math.min(110, (width - 190) / (DATA.heads + 1)));
    const fitScale = Math.min(1, width / (190 + column * (DATA.heads + 1))); // a narrow window shrinks the rows too
    const availableHeight = (height - this.legendHeight) / fitScale - 50;
    const row = Math.max(HEIGHT + 2 * CLEARANCE + 2, Math.min(90, availableHeight / (layers.length - 1)));
    const y = layer => -row * layers.indexOf(layer), mlps = column * (DATA.heads + 0.8);
    this.places = new Map(nodes.map(node => [node, {
      x: node.isMlp ? mlps : column * (node.head ?? Math.floor(DATA.heads / 2) - 0.5),
      y: y(node.layer) - (node.isMlp ? row / 2 : 0),
    }]));
    this.rowGap = row - HEIGHT;
    this.obstacleRows = layers.map(layer => {
      const centres = nodes.filter(node => node.layer === layer && !node.isMlp).map(node => this.places.get(node).x);
      return buildObstacleRow(y(layer), centres, WIDTH, HEIGHT);
    });
    this.routes = new Map();
    this.box = { x: -WIDTH - 20, y: y(DATA.layers) - 25, width: mlps + WIDTH + 150, height: 50 - y(DATA.layers) };
    return layers.slice(1, -1).map(layer =>
      svg("text", { x: -WIDTH + 14, y: y(layer) + 4, fill: "#767676", "text-anchor": "end" }, `L${layer}`));
  }

  /** Returns the points of the edge's polyline, which are cached until the next layout. */
  getRoute(edge) {
    if (!this.routes.has(edge)) {
      this.routes.set(edge, edge.from.isMlp && edge.to.isMlp ? this.routeBetweenMlps(edge) : this.routeAroundHeads(edge));
    }
    return this.routes.get(edge);
  }

  /** Returns an arc on the right of the MLPs' column, as a polyline. */
  routeBetweenMlps({ from, to }) {
    const x = this.places.get(from).x + WIDTH / 2;
    const startY = this.places.get(from).y - 3;
    const endY = this.places.get(to).y + 3;
    const radius = Math.min(100, 10 + (startY - endY) / 5);
    const segmentCount = 12;
    return Array.from({ length: segmentCount + 1 }, (_, index) => {
      const angle = (Math.PI * index) / segmentCount;
      return { x: x + radius * Math.sin(angle), y: startY + ((endY - startY) * (1 - Math.cos(angle))) / 2 };
    });
  }

  /** An edge leaves a head at the top and enters one at the bottom. It uses an MLP's left side, between two rows. */
  routeAroundHeads({ from, to, port, rank }) {
    const laneFraction = (rank * 0.618) % 1; // the golden ratio spreads consecutive ranks evenly
    const getTerminal = (node, offsetX, directionY) => {
      const { x, y } = this.places.get(node);
      if (node.isMlp) {
        const portY = y + directionY * Math.min(3, this.rowGap / 2 - CLEARANCE - 0.5);
        return [{ x: x - WIDTH / 2, y: portY }, { x: x - WIDTH / 2 - 10, y: portY }];
      }
      const portY = y + (directionY * HEIGHT) / 2;
      const stubLength = Math.max(CLEARANCE, this.rowGap / 4);
      return [{ x: x + offsetX, y: portY }, { x: x + offsetX, y: portY + directionY * stubLength }];
    };
    const [sourcePort, start] = getTerminal(from, 0, -1);
    const [targetPort, end] = getTerminal(to, PORTS[port], 1);
    const rows = this.obstacleRows.filter(row => row.bottom < start.y && row.top > end.y);
    return [sourcePort, start, ...findWaypoints(start, end, rows, laneFraction), end, targetPort];
  }

  /** Returns the drawn edge nearest to a window position, if one is within CLICK_RADIUS. The selected node's come first. */
  findEdge(clientX, clientY) {
    const { left, top } = this.frame();
    const { x, y, scale } = this.view;
    const point = { x: (clientX - left - x) / scale, y: (clientY - top - y) / scale };
    for (const edges of this.hitTestOrder) {
      const hits = edges
        .map(edge => ({ edge, distance: getDistanceToPolyline(point, this.getRoute(edge)) }))
        .filter(hit => hit.distance * scale <= CLICK_RADIUS);
      if (hits.length > 0) return hits.sort((a, b) => a.distance - b.distance)[0].edge;
    }
  }

  /** A click on an edge keeps the selected node, a click on the legend changes nothing, and one on the background clears. */
  handleClick(event) {
    if (event.target.closest(".legend")) return;
    const node = NAMED.get(event.target.closest(".node")?.dataset.name);
    const edge = node ? undefined : this.findEdge(event.clientX, event.clientY);
    this.select(edge ? { edge } : { node });
  }

  paths(edges, strength) {
    const groups = new Map(), crowd = Math.min(1, (200 / edges.length) ** 0.35);
    const isCrowded = edges.length > MAX_DETAILED_EDGES;
    const minWideWeight = isCrowded ? 4 : 2;
    for (const edge of edges.toReversed()) {
      const weight = getEdgeWeight(edge);
      const isSolid = isCrowded && weight < minWideWeight; // dashes on thousands of edges quadruple the drawing time
      const key = [weight, bySign(edge.score), isSolid ? "none" : DASHES[edge.port]].join();
      groups.set(key, (groups.get(key) ?? "") + formatPath(this.getRoute(edge), this.isDetailed));
    }
    return svg("g", { fill: "none", class: "edges", "stroke-linejoin": "bevel" }, [...groups].sort().map(([key, d]) => {
      const [weight, stroke, dashes] = key.split(",");
      const opacity = Math.min(0.9, strength * (0.35 * crowd + 0.08 * weight));
      const isHair = weight < minWideWeight; // a browser draws lines of one pixel many times faster
      const width = isHair ? {} : { "data-weight": weight }; // for `updateEdgeWidths`
      return svg("path", { d, stroke, ...width, "stroke-opacity": opacity, "stroke-dasharray": dashes });
    }));
  }

  buildEdgeHighlight(edge) {
    const d = formatPath(this.getRoute(edge), this.isDetailed);
    const weight = Math.max(3, getEdgeWeight(edge));
    return svg("path", { class: "selected-edge", d, fill: "none", stroke: "#1c1c1c", "data-weight": weight, "stroke-dasharray": DASHES[edge.port] });
  }

  node(node, isSelected, isNear) {
    const { x, y } = this.places.get(node), [score] = DATA.scores[node.name] ?? [0], isExplained = node.name in DATA.components;
    const shape = { x: -WIDTH / 2, y: -HEIGHT / 2, width: WIDTH, height: HEIGHT, rx: node.head === undefined ? 1 : 8 };
    const ink = isNear ? "#1c1c1c" : "#aaa";
    const attributes = { class: "node", role: "button", tabindex: -1, "data-name": node.name, "aria-pressed": isSelected };
    return svg("g", { ...attributes, transform: `translate(${x} ${y})` },
      svg("rect", { ...shape, fill: getNodeFill(isNear ? score : 0), stroke: ink, "stroke-width": isSelected ? 3 : isExplained ? 1.4 : 0.4 }),
      svg("text", { y: 4, fill: ink, "text-anchor": "middle", "font-weight": isExplained ? 700 : 400 }, node.name));
  }

  drawLegend() {
    const { width, height } = this.frame();
    const legend = buildLegend(width, getEdgeWidth(WEIGHTS, this.view?.scale ?? 1));
    this.legendHeight = legend.height;
    this.legend.setAttribute("transform", `translate(0 ${height - legend.height})`);
    this.legend.replaceChildren(...legend.elements);
  }

  fit() {
    const { width, height } = this.frame(), box = this.box, room = height - this.legendHeight;
    const scale = Math.max(0.05, Math.min(1.3, width / box.width, room / box.height));
    this.view = { x: width / 2 - scale * (box.x + box.width / 2), y: room / 2 - scale * (box.y + box.height / 2), scale };
    this.isMoved = false;
    this.settle();
  }

  frame() {
    return this.root.parentElement.getBoundingClientRect();
  }

  /** Drawing at a new scale is slow, so a zoom stretches the picture until it pauses. */
  move(dx, dy) {
    const view = Object.assign(this.view, { x: this.view.x + dx, y: this.view.y + dy }), drawn = this.drawn;
    const stretch = view.scale / drawn.scale;
    this.isMoved = true;
    if (stretch === 1) return this.settle();
    this.root.style.transform = `translate(${view.x - stretch * drawn.x}px, ${view.y - stretch * drawn.y}px) scale(${stretch})`;
    this.legend.setAttribute("visibility", "hidden");
    clearTimeout(this.pending);
    this.pending = setTimeout(() => this.settle(), 150);
  }

  /** A new group is drawn sharply at its scale, and the browser then pans its picture of that. */
  settle() {
    const { x, y, scale } = this.view;
    if (scale !== this.drawn?.scale) {
      this.updateEdgeWidths();
      const hairlines = 0.99 / scale / devicePixelRatio, focused = this.focused();
      const scene = svg("g", { class: "scene", "stroke-width": hairlines }, [...this.scene.children]);
      this.scene.replaceWith(scene);
      this.scene = scene;
      if (focused) this.focus(focused);
    }
    this.drawn = { x, y, scale };
    this.scene.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
    this.root.style.transform = "";
    this.legend.removeAttribute("visibility");
  }

  /** Sets the widths of the edges and of the legend's sample for the current scale. */
  updateEdgeWidths() {
    const { scale } = this.view;
    for (const path of this.scene.querySelectorAll("[data-weight]")) {
      path.setAttribute("stroke-width", getEdgeWidth(+path.dataset.weight, scale) / scale);
    }
    this.drawLegend();
  }

  /** About a point of the window, which by default is the graph's centre. */
  zoom(factor, clientX, clientY) {
    const { left, top, width, height } = this.frame(), view = this.view;
    const [x, y] = clientX === undefined ? [width / 2, height / 2] : [clientX - left, clientY - top];
    const applied = Math.max(0.1, Math.min(8, view.scale * factor)) / view.scale;
    view.scale *= applied;
    this.move((x - view.x) * (1 - applied), (y - view.y) * (1 - applied));
  }

  focused() {
    return this.root.contains(document.activeElement) && NAMED.get(document.activeElement.dataset.name);
  }

  focus(node) {
    (this.scene.querySelector(`[data-name="${node.name}"]`) ?? this.root).focus({ preventScroll: true });
  }

  /** Pan only if the node is out of sight. */
  reveal(node) {
    const { width, height } = this.frame(), place = this.places.get(node), view = this.view;
    const [x, y] = [view.x + view.scale * place.x, view.y + view.scale * place.y];
    if (x < 0 || x > width || y < 0 || y > height - this.legendHeight) this.move(width / 2 - x, height / 2 - y);
  }

  /** Left and right go through the nodes in running order, and up and down to the nearest in the next layer. */
  step(dx, dy) {
    const nodes = [...this.places.keys()], from = this.focused() || nodes.at(-1), x = this.places.get(from).x;
    const layer = (dy < 0 ? nodes.find(n => n.layer > from.layer) : nodes.findLast(n => n.layer < from.layer))?.layer;
    const distance = node => Math.abs(this.places.get(node).x - x);
    const next = dx ? nodes[nodes.indexOf(from) + dx] : nodes.filter(n => n.layer === layer).sort((a, b) => distance(a) - distance(b))[0];
    this.focus(next ?? from);
    this.reveal(next ?? from);
  }

  listen() {
    let dragged = 0;
    const arrows = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
    fill(this.root.parentElement, {
      pointerdown: () => (dragged = 0),
      pointermove: event => {
        if (!event.buttons) return;
        dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
        if (dragged > 4) this.move(event.movementX, event.movementY);
      },
      click: event => dragged > 4 || this.handleClick(event),
      wheel: event => {
        event.preventDefault();
        this.zoom(Math.exp(-event.deltaY / 500), event.clientX, event.clientY);
      },
      keydown: event => {
        const arrow = arrows[event.key], factor = { "+": 1.25, "=": 1.25, "-": 0.8 }[event.key];
        if (event.ctrlKey || event.metaKey || event.altKey) return;
        if (arrow) event.shiftKey ? this.move(-60 * arrow[0], -60 * arrow[1]) : this.step(...arrow);
        else if (factor) this.zoom(factor);
        else if (event.key === "0") this.fit();
        else if (["Enter", " "].includes(event.key) && this.focused()) this.select({ node: this.focused() });
        else return;
        event.preventDefault();
      },
    }, []);
  }

  asFile() {
    this.settle();
    const { width, height } = this.frame(), copy = fill(this.root.cloneNode(true), { width, height }, []);
    copy.prepend(svg("rect", { width, height, fill: "#fff" }));
    return new XMLSerializer().serializeToString(copy);
  }
}
