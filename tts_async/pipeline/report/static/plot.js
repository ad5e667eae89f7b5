// Plots a trajectory's answers as points: by attempt and score, or as a tree with edges to their parents.
// All points of one colour are a single SVG path, so the number of elements does not grow with the trajectory.

// A point is selected by a click within this many pixels.
const MAX_CLICK_DISTANCE = 24;
const MAX_SWITCH_MARKERS = 200;
const SCORE_CLASSES = ["level-0", "level-1", "level-2", "level-3", "level-4"];

// A layout has `locate(answer)`, which returns [x, y] as fractions of the plot from its top left corner, and the
// ticks of both axes as [fraction, label].

// Return up to five round integers from 1 to `count`.
function chooseIntegerTicks(count) {
  const power = 10 ** Math.max(0, Math.floor(Math.log10(count / 4)));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => size * 4 >= count);
  const multiples = [1, 2, 3, 4].map((index) => index * step).filter((tick) => tick <= count);
  return removeDuplicates([1, ...multiples]);
}

const getQuantile = (sortedValues, share) => sortedValues[Math.round(share * (sortedValues.length - 1))];

// Return the range of the score axis. It omits scores far below the rest, such as those of failed programs.
function computeScoreRange({ sortedScores }) {
  const [lowest, quartile1, quartile3, highest] = [0, 0.25, 0.75, 1].map((share) => getQuantile(sortedScores, share));
  const fence = quartile1 - 3 * (highest - quartile1);
  const low = quartile3 > quartile1 ? sortedScores.find((score) => score >= fence) : lowest;
  return { low, high: highest, isClipped: low > lowest };
}

function createScoreLayout(group, { answers }) {
  const { low, high, isClipped } = computeScoreRange(group);
  const attemptCount = group.isTree ? answers.length : group.maxAttempts;
  const getX = (attempt) => (attempt - 0.5) / attemptCount;
  // Answers without a score get their own row at the bottom.
  const lowY = group.sortedScores.length < group.answers.length ? 0.82 : 1;
  const getY = (score) => (score === null ? 1 : lowY * Math.min(1, high > low ? (high - score) / (high - low) : 0));
  return {
    locate: (answer) => [getX(answer.attempt), getY(answer.grade_score)],
    xTicks: chooseIntegerTicks(attemptCount).map((attempt) => [getX(attempt), formatNumber(attempt)]),
    yTicks: [
      [0, formatScore(high, 5)],
      high > low && [lowY, `${isClipped ? "≤ " : ""}${formatScore(low, 5)}`],
      lowY < 1 && [1, "no score"],
    ].filter(Boolean),
    getX,
    isByScore: true,
  };
}

// Each leaf gets one column, and a parent is centred above its descendants. The depth increases downwards.
function createTreeLayout(group, { answers }) {
  const byDepth = answers.toSorted((a, b) => a.step - b.step);
  const leafCounts = new Map();
  for (const answer of byDepth.toReversed())
    leafCounts.set(answer, answer.childAnswers.reduce((sum, child) => sum + leafCounts.get(child), 0) || 1);
  const firstColumns = new Map();
  const assignColumns = (siblings, column) => {
    for (const sibling of siblings) {
      firstColumns.set(sibling, column);
      column += leafCounts.get(sibling);
    }
    return column;
  };
  const roots = answers.filter((answer) => !answer.parentAnswers.length);
  const columnCount = assignColumns(roots, 0);
  for (const answer of byDepth) assignColumns(answer.childAnswers, firstColumns.get(answer));
  const maxDepth = byDepth.at(-1).step;
  const getY = (depth) => (depth - 1) / Math.max(1, maxDepth - 1);
  return {
    locate: (answer) => [(firstColumns.get(answer) + leafCounts.get(answer) / 2) / columnCount, getY(answer.step)],
    xTicks: [],
    yTicks: chooseIntegerTicks(maxDepth).map((depth) => [getY(depth), depth > 1 ? formatNumber(depth) : "depth 1"]),
  };
}

// A colouring has the `classes` of the points in drawing order, their `labels`, and `getClass(answer)`.

// Scores are binned by rank, because most are often close to the best one.
function createScoreColouring({ sortedScores }) {
  const bounds = removeDuplicates([0, 0.25, 0.5, 0.75, 0.95].map((share) => getQuantile(sortedScores, share)));
  // If ties leave fewer bins, the best scores keep the strongest colours.
  const classes = SCORE_CLASSES.slice(-bounds.length);
  return {
    classes: ["no-score", ...classes],
    labels: ["no score", ...bounds.map((bound) => `≥ ${formatScore(bound, 5)}`)],
    getClass: ({ grade_score: score }) =>
      score === null ? "no-score" : classes[bounds.findLastIndex((bound) => score >= bound)],
  };
}

// The last colour is shared by all further models.
function createModelColouring({ drawnModels }) {
  const colourCount = 6;
  const labels = drawnModels.map((name, index) =>
    index === colourCount - 1 && drawnModels.length > colourCount ? "other models" : name,
  );
  const classes = drawnModels.slice(0, colourCount).map((_, index) => `model-${index}`);
  return {
    classes: ["no-score", ...classes],
    labels: ["unknown model", ...labels],
    getClass: ({ drawn }) => classes[Math.min(drawnModels.indexOf(drawn), colourCount - 1)] ?? "no-score",
  };
}

const createVerdictColouring = () => ({
  classes: ["ungraded", "stuck_ungraded", "incorrect", "stuck", "correct"],
  labels: ["correctness unknown", "correctness unknown, in an attractor", "incorrect", "incorrect, in an attractor", "correct"],
  getClass: getAnswerClass,
});

function createColourLegend(group, { classes, labels, getClass }) {
  const usedClasses = new Set(group.answers.map(getClass));
  return classes.map(
    (name, index) => usedClasses.has(name) && [html("i", { class: `swatch point ${name}` }), labels[index]],
  );
}

// Return the legend entries for the marks that `createBestScoreMarks` draws for `group`.
const createBestScoreLegend = ({ improvements }) => [
  [html("i", { class: "swatch best-score" }), "best score so far"],
  improvements.some(({ plateau_length }) => plateau_length) && [
    html("i", { class: "swatch plateau" }),
    createTerm("plateau"),
  ],
  improvements.some(({ is_switch }) => is_switch) && [
    html("i", { class: "swatch switch" }),
    "a new best score after a ",
    createTerm("model switch"),
  ],
];

const formatPercent = (fraction) => `${100 * fraction}%`;
const formatPoint = ([x, y]) => `${x.toFixed(6)} ${y.toFixed(4)}`;

// Return an <svg> in which paths use the fractions of a layout as their coordinates.
const createPlotLayer = (className, ...children) =>
  svg("svg", { class: className, viewBox: "0 0 1 1", preserveAspectRatio: "none" }, children);

// Return a path of the edges from each of `answers` to its parents.
function createEdgePath(layout, answers) {
  const formatEdges = (answer) =>
    answer.parentAnswers.map((parent) => `M${formatPoint(layout.locate(parent))}L${formatPoint(layout.locate(answer))}`);
  return svg("path", { class: "edges", d: answers.flatMap(formatEdges).join("") });
}

// Return a path with a dot at each of `answers`. A dot is a line of length 0 with round caps.
const createPointPath = (layout, answers, className) =>
  svg("path", { class: className, d: answers.map((answer) => `M${formatPoint(layout.locate(answer))}h0`).join("") });

// Return the layers that go [below, above] the points: the plateaus, and the best score with its model switches.
function createBestScoreMarks(layout, { answers, improvements }) {
  if (!layout.isByScore || !improvements.length) return [];
  const plateaus = improvements
    .filter(({ plateau_length }) => plateau_length)
    .map(({ attempt, plateau_length }) => {
      const [start, end] = [attempt + 0.5, attempt + plateau_length + 0.5].map(layout.getX);
      return svg("rect", { class: "plateau", x: start, width: end - start, height: 1 });
    });
  const [first, ...later] = improvements.map(({ attempt }) => layout.locate(answers[attempt - 1]));
  const d = `M${formatPoint(first)}${later.map(([x, y]) => `H${x}V${y}`).join("")}H${layout.getX(answers.length)}`;
  const switches = improvements
    .filter(({ is_switch }) => is_switch)
    .slice(-MAX_SWITCH_MARKERS)
    .map(({ attempt }) => {
      const [cx, cy] = layout.locate(answers[attempt - 1]).map(formatPercent);
      return svg("circle", { class: "switch", cx, cy, r: 6 });
    });
  return [
    createPlotLayer("", plateaus),
    [createPlotLayer("", svg("path", { class: "best-score", d })), svg("svg", {}, switches)],
  ];
}

// The plot of one trajectory. `element` scrolls horizontally when it is zoomed.
class TrajectoryPlot {
  constructor(trajectory, layout, colouring, selectAnswer) {
    const { answers } = trajectory;
    Object.assign(this, { answers, layout });
    const answersByClass = Map.groupBy(answers, colouring.getClass);
    const points = colouring.classes.map((name) =>
      createPointPath(layout, answersByClass.get(name) ?? [], `points ${name}`),
    );
    const [below, above] = createBestScoreMarks(layout, trajectory);
    const createTick = (axis, property) => ([fraction, label]) => {
      const tick = html("span", { class: `${axis}-tick` }, label);
      tick.style[property] = formatPercent(fraction);
      return tick;
    };
    const edges = !layout.isByScore && createEdgePath(layout, answers);
    this.selectionLayer = createPlotLayer("selection");
    this.area = html(
      "div",
      { class: "plot-area" },
      below,
      createPlotLayer("answers", edges, points),
      above,
      this.selectionLayer,
      layout.xTicks.map(createTick("x", "left")),
    );
    const onclick = (event) => {
      // A key press on a button also fires a click, which has no pointer position.
      const answer = event.detail > 0 && this.findNearestAnswer(event);
      if (answer) selectAnswer(answer);
    };
    this.viewport = html("div", { class: "plot-viewport", tabindex: -1, onclick }, this.area);
    const yAxis = html("div", { class: "y-axis", "aria-hidden": true }, layout.yTicks.map(createTick("y", "top")));
    this.element = html("div", { class: layout.isByScore ? "plot by-score" : "plot" }, yAxis, this.viewport);
    this.setZoom(1);
  }

  // Make the plot `zoom` times as wide as its viewport. The points shrink as they get denser.
  setZoom(zoom) {
    const density = this.answers.length / zoom;
    this.area.style.width = formatPercent(zoom);
    this.area.style.setProperty("--point-size", `${Math.max(3, Math.min(8, 14 - 3 * Math.log10(density)))}px`);
    this.area.style.setProperty("--edge-opacity", Math.max(0.12, Math.min(0.8, 15 / Math.sqrt(density))));
  }

  findNearestAnswer({ clientX, clientY }) {
    const { left, top, width, height } = this.area.getBoundingClientRect();
    let [nearest, minDistance] = [undefined, MAX_CLICK_DISTANCE];
    for (const answer of this.answers) {
      const [x, y] = this.layout.locate(answer);
      const distance = Math.hypot(left + x * width - clientX, top + y * height - clientY);
      if (distance < minDistance) [nearest, minDistance] = [answer, distance];
    }
    return nearest;
  }

  // Put `marker` on `answer`, and emphasise the edges of `lineage`. If `answer` is not in this plot, clear both.
  markSelection(answer, marker, lineage) {
    const isInPlot = answer?.trajectory.answers === this.answers;
    setChildren(this.selectionLayer, isInPlot && createEdgePath(this.layout, lineage));
    if (!isInPlot) return;
    // Appending the marker again would take the focus from it.
    if (marker.parentNode !== this.area) this.area.append(marker);
    const [x, y] = this.layout.locate(answer);
    [marker.style.left, marker.style.top] = [x, y].map(formatPercent);
    const { scrollLeft, clientWidth } = this.viewport;
    const offset = x * this.area.offsetWidth;
    if (offset < scrollLeft || offset > scrollLeft + clientWidth - 24) this.viewport.scrollLeft = offset - clientWidth / 2;
  }
}
