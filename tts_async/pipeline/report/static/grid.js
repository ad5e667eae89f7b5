// The grid of a problem's experiments, with a row per method or fork and a column per model setting.

const MAX_THUMBNAIL_LINES = 6;
const MAX_THUMBNAIL_BINS = 120;

// Return a miniature of `group`, with one coloured line per trajectory.
function createThumbnail(group, getClass) {
  const trajectories = group.trajectories.slice(0, MAX_THUMBNAIL_LINES);
  // In a long trajectory, one answer stands for each bin of answers: a correct one if there is any.
  const binSize = Math.ceil(group.maxAttempts / MAX_THUMBNAIL_BINS) || 1;
  const width = Math.ceil(group.maxAttempts / binSize) || 1;
  const createLine = ({ answers, stalled }) => {
    const bins = Map.groupBy(answers, (_, index) => Math.floor(index / binSize)).values();
    const classes = [...bins].map((bin) => getClass(bin.find(({ correct }) => correct) ?? bin[0]));
    // Each run of answers that have the same colour is one rectangle, and each colour is one path.
    const starts = [...classes.keys()].filter((x) => classes[x] !== classes[x - 1]);
    const runs = starts.map((x, index) => ({ x, d: `M${x} 0H${starts[index + 1] ?? classes.length}v1H${x}z` }));
    const paths = [...Map.groupBy(runs, ({ x }) => classes[x])].map(([name, items]) =>
      svg("path", { class: name, d: items.map(({ d }) => d).join("") }),
    );
    return [
      svg("svg", { viewBox: `0 0 ${width} 1`, preserveAspectRatio: "none" }, paths),
      html("b", {}, stalled && "•"),
    ];
  };
  return html("span", { class: "thumbnail", "aria-hidden": true }, trajectories.map(createLine));
}

// Return the counts of `group` as text such as "2/3". An unknown count is a dash rather than omitted, so that
// all cells have the same layout.
function formatGroupCounts(group) {
  const formatFraction = (trajectories, predicate) =>
    trajectories.length ? `${trajectories.filter(predicate).length}/${trajectories.length}` : "–";
  if (group.fork) {
    const recoverable = group.trajectories.filter(({ outcome }) => ["recovered", "not_recovered"].includes(outcome));
    return {
      [group.entryGroups.length > 1 ? "arms" : "arm"]: String(group.entryGroups.length),
      recovered: formatFraction(recoverable, ({ outcome }) => outcome === "recovered"),
    };
  }
  if (group.hasOnlyScores) return { "best score": formatScore(group.sortedScores.at(-1)) };
  if (group.isTree) {
    const graded = group.trajectories.filter(({ solved }) => solved != null);
    const best = group.hasScores && { "best score": formatScore(group.sortedScores.at(-1)) };
    return { solved: formatFraction(graded, ({ solved }) => solved), ...best };
  }
  const finished = group.trajectories.filter(({ ending }) => ending !== "unfinished");
  const graded = finished.filter(({ ending }) => !["stuck_ungraded", "ungraded"].includes(ending));
  return {
    solved: formatFraction(graded, ({ solved }) => solved),
    correct: formatFraction(graded, ({ ending }) => ending === "correct"),
    stuck: formatFraction(group.isSequential ? finished : [], isStuck),
  };
}

// Return the table cell for `group`, and store its button as the `button` of each of its `entryGroups`.
function createGridCell(group, getClass, selectGroup) {
  if (!group) return html("td");
  const counts = Object.entries(formatGroupCounts(group));
  const stalledCount = group.trajectories.filter((trajectory) => trajectory.stalled).length;
  const breakoutCount = group.answers.filter((answer) => answer.is_breakout).length;
  const labelParts = [
    ...counts.map(([name, count]) => `${count} ${name}`),
    `${stalledCount} stalled`,
    formatCount(breakoutCount, "breakout"),
  ];
  group.button = html(
    "button",
    {
      type: "button",
      tabindex: -1,
      "data-key": formatExperimentTitle(group),
      "aria-label": `${group.name}, ${group.model}: ${labelParts.join(", ")}`,
      onclick: () => selectGroup(group),
    },
    createThumbnail(group, getClass),
    html(
      "span",
      { class: "counts" },
      counts.map(([name, count]) => html("span", {}, html("b", {}, count), name)),
    ),
    breakoutCount > 0 && html("span", { class: "badge" }, `↑${breakoutCount}`),
  );
  for (const entryGroup of group.entryGroups) entryGroup.button = group.button;
  return html("td", {}, group.button);
}

// Return the grid and its legend. The grid is one tab stop, and the arrow keys move within it.
function createGrid(experimentGroups, selectExperiment) {
  const groups = mergeForkArms(experimentGroups);
  const selectGroup = ({ entryGroups }) => selectExperiment(entryGroups[0]);
  const models = removeDuplicates(groups.map((group) => group.model));
  // Without verdicts, all thumbnails share one scale of scores.
  const hasOnlyScores = groups.some((group) => group.hasScores) && groups.every((group) => group.hasOnlyScores || !group.hasScores);
  const sortedScores = hasOnlyScores && Float64Array.from(groups.flatMap((group) => [...group.sortedScores])).sort();
  const scoreColouring = hasOnlyScores ? createScoreColouring({ sortedScores }) : null;
  const groupsByMethod = Map.groupBy(groups, (group) => group.name);
  const methods = [...groupsByMethod.keys()];
  const rows = methods.map((method) =>
    models.map((model) => groupsByMethod.get(method).find((group) => group.model === model)),
  );
  const onkeydown = (event) => {
    const current = groups.find((group) => group.button === event.target);
    const offset = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (!current || !offset || event.altKey || event.metaKey) return;
    event.preventDefault();
    const currentRow = rows.find((row) => row.includes(current));
    const currentColumn = rows.map((row) => row[currentRow.indexOf(current)]);
    const isHorizontal = ["ArrowLeft", "ArrowRight"].includes(event.key);
    const line = (isHorizontal ? currentRow : currentColumn).filter(Boolean);
    const next = line[line.indexOf(current) + offset];
    if (!next) return;
    selectGroup(next);
    next.button.focus();
  };
  const headers = models.map((model) => html("th", { scope: "col" }, model));
  const createRow = (row, index) =>
    html(
      "tr",
      {},
      html("th", { scope: "row" }, methods[index]),
      row.map((group) => createGridCell(group, scoreColouring?.getClass ?? getAnswerClass, selectGroup)),
    );
  const table = html(
    "table",
    { onkeydown },
    html("thead", {}, html("tr", {}, html("td"), headers)),
    html("tbody", {}, rows.map(createRow)),
  );
  return [html("div", { class: "scroll grid" }, table), createGridLegend(groups, scoreColouring)];
}

function createGridLegend(groups, scoreColouring) {
  const answers = groups.flatMap((group) => group.answers);
  if (scoreColouring)
    return createLegend([
      ["Each line shows the scores of one ", createTerm("seed"), ":"],
      ...createColourLegend({ answers }, scoreColouring),
    ]);
  const usedClasses = new Set(answers.map(getAnswerClass));
  const labels = {
    correct: "correct",
    incorrect: "incorrect",
    stuck: ["incorrect, in an ", createTerm("attractor"), " or a repeated ending"],
    ungraded: "correctness unknown",
    stuck_ungraded: ["correctness unknown, in an ", createTerm("attractor"), " or a repeated ending"],
  };
  const swatches = Object.entries(labels)
    .filter(([name]) => usedClasses.has(name))
    .map(([name, label]) => [html("i", { class: `swatch ${name}` }), label]);
  const hasStall = groups.some((group) => group.trajectories.some((trajectory) => trajectory.stalled));
  return createLegend([
    ["Each line shows the answers of one ", createTerm("seed"), ":"],
    ...swatches,
    hasStall && ["• ", createTerm("stalled")],
    answers.some((answer) => answer.is_breakout) && ["↑ ", createTerm("breakout", "breakouts")],
    groups.some(({ isTree }) => !isTree) && [
      ["The counts show how many seeds ", createTerm("solved"), " the problem, "],
      [createTerm("ended correct"), " or got ", createTerm("stuck"), "."],
    ],
  ]);
}
