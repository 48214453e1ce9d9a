// Edge geometry. An edge is a polyline that avoids the rectangles of all nodes, so it touches only its own two nodes.

const CLEARANCE = 4; // between an edge's centre line and a node
const MAX_LANE_OFFSET = 12; // added to CLEARANCE where there is space, so that edges that bend at one node stay apart
const CORNER_RADIUS = 12; // a larger radius would cut through CLEARANCE

const clamp = (value, min, max) => Math.max(min, Math.min(max, value));

/** Returns a row's vertical extent and its node-free x intervals. `centres` are its nodes' x, in ascending order. */
function buildObstacleRow(y, centres, nodeWidth, nodeHeight) {
  const halfWidth = nodeWidth / 2 + CLEARANCE;
  const halfHeight = nodeHeight / 2 + CLEARANCE;
  const starts = [-Infinity, ...centres.map(x => x + halfWidth)];
  const ends = [...centres.map(x => x - halfWidth), Infinity];
  return { top: y - halfHeight, bottom: y + halfHeight, gaps: starts.map((start, index) => [start, ends[index]]) };
}

/** Returns the x interval that an edge may use in the gap nearest to `x`. `laneFraction` is in [0, 1). */
function findLane(row, x, laneFraction) {
  const nextIndex = row.gaps.findIndex(([, end]) => end >= x);
  const previous = row.gaps[nextIndex - 1];
  const next = row.gaps[nextIndex];
  const [start, end] = previous && x - previous[1] < next[0] - x ? previous : next;
  if (end - start < 2 * MAX_LANE_OFFSET) {
    const laneX = start + laneFraction * (end - start);
    return [laneX, laneX];
  }
  return [start + laneFraction * MAX_LANE_OFFSET, end - laneFraction * MAX_LANE_OFFSET];
}

/**
 * Returns the waypoints between `start` and `end` that avoid the nodes of `rows`, which are ordered bottom to top.
 * The straight line is moved into a gap of one blocking row, and the parts below and above it are routed recursively.
 */
function findWaypoints(start, end, rows, laneFraction) {
  const getX = y => start.x + ((end.x - start.x) * (y - start.y)) / (end.y - start.y);
  const blockingRows = rows.filter(row => {
    const left = Math.min(getX(row.bottom), getX(row.top));
    const right = Math.max(getX(row.bottom), getX(row.top));
    return !row.gaps.some(gap => gap[0] <= left && right <= gap[1]);
  });
  if (blockingRows.length === 0) return [];
  const row = blockingRows[blockingRows.length >> 1];
  const rowIndex = rows.indexOf(row);
  const lane = findLane(row, getX((row.bottom + row.top) / 2), laneFraction);
  const entry = { x: clamp(getX(row.bottom), ...lane), y: row.bottom };
  const exit = { x: clamp(getX(row.top), ...lane), y: row.top };
  return [
    ...findWaypoints(start, entry, rows.slice(0, rowIndex), laneFraction),
    entry,
    exit,
    ...findWaypoints(exit, end, rows.slice(rowIndex + 1), laneFraction),
  ];
}

/** Returns SVG path data for the polyline `points`, with rounded corners if `isRounded`. */
function formatPath(points, isRounded) {
  const formatPoint = ({ x, y }) => `${Math.round(10 * x) / 10} ${Math.round(10 * y) / 10}`;
  if (!isRounded) return `M${points.map(formatPoint).join(" ")}`;
  const formatTangentPoint = (corner, neighbour) => {
    const fraction = Math.min(0.5, CORNER_RADIUS / Math.hypot(neighbour.x - corner.x, neighbour.y - corner.y));
    return formatPoint({ x: corner.x + fraction * (neighbour.x - corner.x), y: corner.y + fraction * (neighbour.y - corner.y) });
  };
  const corners = points.slice(1, -1).map((corner, index) =>
    `L${formatTangentPoint(corner, points[index])}Q${formatPoint(corner)} ${formatTangentPoint(corner, points[index + 2])}`);
  return `M${formatPoint(points[0])}${corners.join("")}L${formatPoint(points.at(-1))}`;
}

function getDistanceToPolyline(point, points) {
  const distances = points.slice(1).map((end, index) => {
    const start = points[index];
    const dx = end.x - start.x;
    const dy = end.y - start.y;
    const fraction = clamp(((point.x - start.x) * dx + (point.y - start.y) * dy) / (dx * dx + dy * dy || 1), 0, 1);
    return Math.hypot(start.x + fraction * dx - point.x, start.y + fraction * dy - point.y);
  });
  return Math.min(...distances);
}
