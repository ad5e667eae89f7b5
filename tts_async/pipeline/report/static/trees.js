// The view of a group of imported trees, with one plot per tree. It is one tab stop, with arrow-key navigation.

const TREE_LAYOUTS = {
  tree: { label: "Tree", create: createTreeLayout, isAvailable: () => true },
  score: { label: "Score by attempt", create: createScoreLayout, isAvailable: (group) => group.hasScores },
};
const TREE_COLOURINGS = {
  score: { label: "Score", create: createScoreColouring, isAvailable: (group) => group.hasScores },
  verdict: { label: "Correctness", create: createVerdictColouring, isAvailable: (group) => !group.hasOnlyScores },
  model: { label: "Model", create: createModelColouring, isAvailable: (group) => group.drawnModels.length > 1 },
};
const ZOOM_FACTOR = 2;
// At the highest zoom, this many answers share the width of the plot.
const MIN_VISIBLE_ANSWERS = 50;
// A wider plot would exceed the size that browsers can draw.
const MAX_ZOOM = 256;
// Settings that persist when another group is selected.
const treePreferences = { layout: "tree", colouring: "score" };

// Return the entries of `options` that `group` has data for, and the key of the one to use.
function selectTreeOption(options, group, preferredKey) {
  const keys = Object.keys(options).filter((key) => options[key].isAvailable(group));
  return [keys, keys.includes(preferredKey) ? preferredKey : keys[0]];
}

function listAncestors(answer) {
  const ancestors = [];
  for (let node = answer; node; node = node.parentAnswers[0]) ancestors.push(node);
  return ancestors;
}

class TreeView {
  zoom = 1;

  constructor(problem, group, selectAnswer) {
    Object.assign(this, { problem, group, selectAnswer });
    this.trees = group.trajectories.filter(({ answers }) => answers.length);
    this.defaultAnswer = findBestAnswer(this.trees[0].answers);
    this.marker = html("button", { type: "button", class: "answer marker", "data-key": "marker" });
    this.controls = html("div", { class: "filters" });
    this.body = html("div");
    this.content = [this.controls, this.body];
    this.drawPlots();
  }

  drawPlots() {
    const { group } = this;
    const [layoutKeys, layoutKey] = selectTreeOption(TREE_LAYOUTS, group, treePreferences.layout);
    const [colouringKeys, colouringKey] = selectTreeOption(TREE_COLOURINGS, group, treePreferences.colouring);
    const colouring = TREE_COLOURINGS[colouringKey].create(group);
    const selectAndFocus = (answer) => {
      this.selectAnswer(answer);
      this.marker.focus({ preventScroll: true });
    };
    this.plots = this.trees.map(
      (tree) => new TrajectoryPlot(tree, TREE_LAYOUTS[layoutKey].create(group, tree), colouring, selectAndFocus),
    );
    const renderTree = (tree, index) =>
      html(
        "div",
        { class: "trajectory tree" },
        describeTrajectory(group, tree, selectAndFocus),
        this.plots[index].element,
      );
    const createOption = (label, name, options, keys, key) =>
      keys.length > 1 &&
      createDropdown(label, keys.map((item) => [item, options[item].label]), key, (value) => {
        treePreferences[name] = value;
        this.drawPlots();
      });
    setChildren(
      this.controls,
      createOption("Layout", "layout", TREE_LAYOUTS, layoutKeys, layoutKey),
      createOption("Colour", "colouring", TREE_COLOURINGS, colouringKeys, colouringKey),
      createButton("Zoom in", () => this.setZoom(this.zoom * ZOOM_FACTOR)),
      createButton("Zoom out", () => this.setZoom(this.zoom / ZOOM_FACTOR)),
    );
    setChildren(
      this.body,
      createLegend([
        ...createColourLegend(group, colouring),
        ...(layoutKey === "score" ? createBestScoreLegend(group) : []),
      ]),
      this.trees.map(renderTree),
      createLegend([
        `Each point is one answer. The ${layoutKey === "score" ? "dashed" : "thick"} line joins the selected one to its ancestors.`,
        html(
          "span",
          { class: "keyboard-hint" },
          "Keys: ↑ parent, ↓ child, ← → neighbours, Home root, End best answer, + − zoom, ",
          this.trees.length > 1 && "Page Up and Page Down another tree, ",
          "Enter its text.",
        ),
      ]),
    );
    this.setZoom(this.zoom);
  }

  setZoom(zoom) {
    this.zoom = Math.max(1, Math.min(zoom, MAX_ZOOM, this.group.maxAttempts / MIN_VISIBLE_ANSWERS));
    for (const plot of this.plots) plot.setZoom(this.zoom);
    if (this.marker.ariaLabel) this.markSelection(this.answer);
  }

  // Handle a `key` that does not move the selection, and return whether it was one.
  handleKey(key) {
    const factor = { "+": ZOOM_FACTOR, "=": ZOOM_FACTOR, "-": 1 / ZOOM_FACTOR }[key];
    if (factor) this.setZoom(this.zoom * factor);
    return Boolean(factor);
  }

  getButton() {
    return this.marker;
  }

  markSelection(answer) {
    this.answer = answer;
    const marked = answer ?? this.defaultAnswer;
    // Going up and then down again returns along this lineage.
    if (!this.lineage?.includes(marked)) this.lineage = listAncestors(marked);
    this.marker.ariaLabel = describeAnswer(this.problem, marked);
    this.marker.ariaCurrent = answer ? "true" : null;
    for (const plot of this.plots) plot.markSelection(marked, this.marker, listAncestors(marked));
  }

  findAnswerForKey(answer, key) {
    const treeIndex = this.trees.indexOf(answer.trajectory);
    const { answers, layout } = this.plots[treeIndex];
    const findNeighbour = (offset) => {
      const row = layout.isByScore ? answers : answers.filter(({ step }) => step === answer.step);
      const sortedRow = row.toSorted((a, b) => layout.locate(a)[0] - layout.locate(b)[0]);
      return sortedRow[sortedRow.indexOf(answer) + offset];
    };
    const findInTree = (offset) => findBestAnswer(this.trees[treeIndex + offset]?.answers ?? []);
    const findAnswer = {
      ArrowLeft: () => findNeighbour(-1),
      ArrowRight: () => findNeighbour(1),
      ArrowUp: () => answer.parentAnswers[0],
      ArrowDown: () => this.lineage[this.lineage.indexOf(answer) - 1] ?? findBestAnswer(answer.childAnswers),
      Home: () => this.lineage.at(-1),
      End: () => findBestAnswer(answers),
      PageUp: () => findInTree(-1),
      PageDown: () => findInTree(1),
    }[key];
    return findAnswer && (findAnswer() ?? answer);
  }
}
