// The graph's legend. Its items wrap and are never scaled, so a sample line has the on-screen width of an edge.

const LEGEND_LINE_HEIGHT = 18, LEGEND_PADDING = 7;
const LEGEND_CHARACTER_WIDTH = 5.8; // an upper estimate of the mean, at font size 11

/** Returns the legend's `elements` and its `height`, for a graph that is `width` pixels wide. */
function buildLegend(width, strongestEdgeWidth) {
  const buildLine = (stroke, strokeWidth, dashes = "none", attributes = {}) =>
    svg("path", { d: "M0 0h22", stroke, "stroke-width": strokeWidth, "stroke-dasharray": dashes, ...attributes });
  const buildSwatch = score =>
    svg("rect", { class: "node-sample", y: -6, width: 22, height: 12, rx: 5, fill: getNodeFill(score), stroke: "#1c1c1c", "stroke-width": 0.4 });
  const groups = [
    [
      [buildLine(RED, 3), "edge raises the metric"],
      [buildLine(BLUE, 3), "lowers it"],
      [buildLine("#555", strongestEdgeWidth, "none", { class: "width-sample" }), `score ±${signed(STRONGEST).slice(1)}`],
    ],
    [
      [buildLine("#555", 2, DASHES.q), "q (enters left)"],
      [buildLine("#555", 2, DASHES.k), "k (middle)"],
      [buildLine("#555", 2, DASHES.v), "v (right)"],
    ],
    [
      [buildSwatch(TOP_SCORE), `node score ${signed(TOP_SCORE)}`],
      [buildSwatch(TOP_SCORE / 4), signed(TOP_SCORE / 4)],
      [buildSwatch(0), "0"],
      [buildSwatch(-TOP_SCORE / 4), signed(-TOP_SCORE / 4)],
      [buildSwatch(-TOP_SCORE), signed(-TOP_SCORE)],
    ],
  ];
  const getItemWidth = ([, label]) => 36 + LEGEND_CHARACTER_WIDTH * label.length;
  const cursor = { x: LEGEND_PADDING, y: LEGEND_PADDING + LEGEND_LINE_HEIGHT / 2 };
  const wrapUnlessFits = nextWidth => {
    if (cursor.x === LEGEND_PADDING || cursor.x + nextWidth <= width) return;
    cursor.x = LEGEND_PADDING;
    cursor.y += LEGEND_LINE_HEIGHT;
  };
  const items = [];
  for (const group of groups) {
    wrapUnlessFits(group.reduce((sum, item) => sum + getItemWidth(item), 0));
    for (const item of group) {
      const [sample, label] = item;
      wrapUnlessFits(getItemWidth(item));
      items.push(svg("g", { transform: `translate(${cursor.x} ${cursor.y})` }, sample, svg("text", { x: 27, y: 4 }, label)));
      cursor.x += getItemWidth(item);
    }
  }
  const height = cursor.y + LEGEND_LINE_HEIGHT / 2 + LEGEND_PADDING;
  return { height, elements: [svg("rect", { width, height, fill: "#fff" }), ...items] };
}
