// The transition graph of a group. Clusters lie on a circle, and those of one attractor are adjacent.

const GRAPH_MARGIN = 55;
const computeLayoutRadius = (clusterCount) => Math.min(140, 35 + 13 * clusterCount);

// Return a Map from each cluster of `group` to its node: its answers, position and radius.
function computeNodeLayout(group) {
  const answersByCluster = Map.groupBy(
    group.answers.filter((answer) => answer.cluster !== null),
    (answer) => answer.cluster,
  );
  const clusters = removeDuplicates([
    ...group.lettered_attractors.flatMap((attractor) => attractor.clusters),
    ...[...answersByCluster.keys()].sort((a, b) => a - b),
  ]);
  const maxClusterSize = Math.max(...[...answersByCluster.values()].map((answers) => answers.length));
  const layoutRadius = computeLayoutRadius(clusters.length);
  const maxNodeRadius = Math.min(22, (0.8 * Math.PI * layoutRadius) / clusters.length);
  return new Map(
    clusters.map((cluster, index) => {
      const angle = (2 * Math.PI * index) / clusters.length - Math.PI / 2;
      const answers = answersByCluster.get(cluster);
      const radius = maxNodeRadius * (0.4 + 0.6 * Math.sqrt(answers.length / maxClusterSize));
      const [x, y] = [layoutRadius * Math.cos(angle), layoutRadius * Math.sin(angle)];
      return [cluster, { cluster, answers, angle, radius, x, y }];
    }),
  );
}

// Return the point at `distance` from `origin` in the direction of `target`.
function moveToward(origin, target, distance) {
  const fraction = distance / Math.hypot(target.x - origin.x, target.y - origin.y);
  return { x: origin.x + (target.x - origin.x) * fraction, y: origin.y + (target.y - origin.y) * fraction };
}

function createSelfLoop(node, width) {
  const formatPoint = (angleOffset, distanceFromEdge) => {
    const [angle, distance] = [node.angle + angleOffset, node.radius + distanceFromEdge];
    return `${node.x + distance * Math.cos(angle)},${node.y + distance * Math.sin(angle)}`;
  };
  const d = `M${formatPoint(-0.45, 0)} C${formatPoint(-0.5, 32)} ${formatPoint(0.5, 32)} ${formatPoint(0.45, 0)}`;
  return svg("path", { d, "stroke-width": width });
}

function createArrow(source, target, width) {
  // The control point is offset to one side, so that the arrows in the two directions do not overlap.
  const control = {
    x: 0.38 * (source.x + target.x) + 0.1 * (target.y - source.y),
    y: 0.38 * (source.y + target.y) - 0.1 * (target.x - source.x),
  };
  const start = moveToward(source, control, source.radius);
  const tip = moveToward(target, control, target.radius + 2);
  const base = moveToward(target, control, target.radius + 7 + width);
  const [dx, dy] = [0.45 * (tip.y - base.y), 0.45 * (base.x - tip.x)];
  return [
    svg("path", {
      d: `M${start.x},${start.y} Q${control.x},${control.y} ${base.x},${base.y}`,
      "stroke-width": width,
    }),
    svg("polygon", {
      points: `${tip.x},${tip.y} ${base.x + dx},${base.y + dy} ${base.x - dx},${base.y - dy}`,
    }),
  ];
}

// Return the graph with its heading and caption, or null if `group` has no transition between clusters.
function createTransitionGraph(group, selectAnswer) {
  const transitions = group.answers
    .flatMap((child) => child.parentAnswers.map((parent) => [parent.cluster, child.cluster]))
    .filter((clusters) => !clusters.includes(null));
  if (!transitions.length) return null;
  const edges = [...Map.groupBy(transitions, String).values()].map((duplicates) => ({
    clusters: duplicates[0],
    count: duplicates.length,
  }));
  const nodes = computeNodeLayout(group);
  const maxCount = Math.max(...edges.map(({ count }) => count));
  const edgeElements = edges.map(({ clusters, count }) => {
    const [source, target] = clusters.map((cluster) => nodes.get(cluster));
    const width = 0.6 + (4.4 * count) / Math.max(maxCount, 8);
    return svg(
      "g",
      { "data-source": source.cluster },
      svg("title", {}, `${source.cluster} → ${target.cluster}: ${formatCount(count, "step")}`),
      source === target ? createSelfLoop(source, width) : createArrow(source, target, width),
    );
  });
  const nodeElements = [...nodes.values()].map(({ cluster, answers, x, y, radius }) =>
    svg(
      "g",
      {
        class: `${getClusterClass(cluster)} ${answers[0].attractors.length ? "lettered" : ""}`,
        onclick: () => selectAnswer(answers[0]),
      },
      svg("title", {}, `Cluster ${cluster}: ${formatCount(answers.length, "answer")}`),
      svg("circle", { cx: x, cy: y, r: radius }),
      svg("text", { x, y }, cluster),
    ),
  );
  const size = 2 * (computeLayoutRadius(nodes.size) + GRAPH_MARGIN);
  return [
    html("h3", {}, "Transitions between clusters"),
    svg(
      "svg",
      {
        class: "graph",
        width: size,
        viewBox: `${-size / 2} ${-size / 2} ${size} ${size}`,
        role: "img",
        "aria-label": "Transition graph",
      },
      edgeElements,
      nodeElements,
    ),
    createNote(
      "Each arrow points from a parent's cluster to its child's cluster, and wider arrows are more frequent. ",
      "Arrows from the selected answer's cluster are emphasised.",
      group.attractors > 0 && " Outlined clusters belong to an attractor with a letter.",
    ),
  ];
}
