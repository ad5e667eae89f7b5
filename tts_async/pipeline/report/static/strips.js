// Draws a trajectory as a strip of answer boxes. A group's strips are one tab stop, with arrow-key navigation.

const MIN_PLOTTED_ATTEMPTS = 8;

// Return the band under an answer's box, which shows its attractor's letter or a breakout arrow.
function createAttractorBand(answer) {
  const { finalAttractor } = answer.trajectory;
  const attractor = answer.attractors.includes(finalAttractor) ? finalAttractor : answer.attractors[0];
  let modifier = "";
  if (answer.is_breakout) modifier = "breakout";
  else if (attractor) modifier = "lettered";
  else if (answer.in_attractor) modifier = "unlettered";
  return html("span", { class: `attractor-band ${modifier}` }, answer.is_breakout && "↑", attractor?.letter);
}

// Return whether `answer` has its trajectory's best score so far. An arm of a fork must also beat its prefix.
function isNewBest({ trajectory, attempt, grade_score }) {
  const isImprovement = trajectory.improvements.some((improvement) => improvement.attempt === attempt);
  return isImprovement && grade_score > (trajectory.start_best ?? -Infinity);
}

// Return the box for `answer`, and store it as `answer.button`.
function createAnswerButton(problem, group, answer, selectAnswer) {
  const label = describeAnswer(problem, answer);
  answer.button = html(
    "button",
    {
      type: "button",
      class: "answer",
      tabindex: -1,
      title: label,
      "aria-label": label,
      "data-key": `${formatExperimentTitle(group)} ${buildPositionKey(answer)}`,
      onclick: () => selectAnswer(answer),
    },
    html("span", { class: `cell ${getAnswerClass(answer)}` }, group.isPopulation ? answer.slot : answer.step),
    createClusterChip(answer.cluster),
    group.hasScores &&
      html(isNewBest(answer) ? "b" : "span", { class: "score" }, answer.grade_score === null ? "–" : formatScore(answer.grade_score, 5)),
    group.attractors > 0 && createAttractorBand(answer),
    group.drawnModels.length > 1 &&
      html("span", { class: "model-label" }, answer.drawn && abbreviateModel(group, answer.drawn)),
  );
  return answer.button;
}

// Split `answers` into segments: by state in a population, and wherever the final answer changes in a chain.
function splitIntoSegments(group, answers) {
  const field = group.isPopulation ? "step" : "final_id";
  const segments = [];
  for (const answer of answers) {
    const segment = segments.at(-1);
    if (segment && segment[0][field] === answer[field]) segment.push(answer);
    else segments.push([answer]);
  }
  return segments;
}

function createStrip(problem, group, answers, selectAnswer) {
  const createSegment = (segment) => {
    // A score says more than a final answer that is cut to the width of one box.
    const modalAnswer = !(group.hasOnlyScores && segment.length < 2) && findModalAnswer(segment);
    const finalLabel = modalAnswer && [
      modalAnswer.correct && "✓ ",
      // A single box is too narrow for both the check mark and the final answer.
      !(modalAnswer.correct && segment.length < 2) && renderFinalAnswer(problem, modalAnswer),
    ];
    const label = group.isPopulation
      ? [`state ${segment[0].step}`, finalLabel && [", most often ", finalLabel]]
      : finalLabel;
    const buttons = segment.map((answer) => createAnswerButton(problem, group, answer, selectAnswer));
    return html("div", { class: "segment" }, html("small", {}, label), html("div", {}, buttons));
  };
  return html(
    "div",
    { class: `strip ${group.isPopulation ? "population" : ""} ${group.hasScores ? "scored" : ""}` },
    splitIntoSegments(group, answers).map(createSegment),
  );
}

// Return the answer that pressing `key` moves to from `answer`, or undefined if `key` does not navigate.
function findAnswerInStrips(strips, answer, key) {
  const stripIndex = strips.findIndex((answers) => answers.includes(answer));
  const strip = strips[stripIndex];
  const index = strip.indexOf(answer);
  const isNotLater = ({ step, slot }) => (step - answer.step || slot - answer.slot) <= 0;
  const findClosestIn = (otherStrip) => otherStrip?.findLast(isNotLater) ?? otherStrip?.[0] ?? answer;
  return {
    // The strip of a fork's arm starts after the prefix.
    ArrowLeft: strip[index - 1] ?? answer.parentAnswers.at(-1) ?? answer,
    ArrowRight: strip[index + 1] ?? answer,
    ArrowUp: findClosestIn(strips[stripIndex - 1]),
    ArrowDown: findClosestIn(strips[stripIndex + 1]),
    Home: strip[0],
    End: strip.at(-1),
  }[key];
}

// Return the methods of a view whose answers are the boxes of `strips`, which is an array of arrays of answers.
function createStripNavigation(strips) {
  const answers = strips.flat();
  const nonEmptyStrips = strips.filter((strip) => strip.length);
  return {
    getButton: (answer) => answer.button,
    findAnswerForKey: (answer, key) => findAnswerInStrips(nonEmptyStrips, answer, key),
    markSelection(selected) {
      const parents = new Set(selected?.parentAnswers);
      for (const answer of answers) {
        answer.button.tabIndex = answer === (selected ?? answers[0]) ? 0 : -1;
        answer.button.ariaCurrent = answer === selected ? "true" : null;
        answer.button.classList.toggle("parent", parents.has(answer));
      }
    },
  };
}

// Return the view of `group` with one strip per seed. Long scored trajectories also get a plot.
function createStripView(problem, group, selectAnswer) {
  const { trajectories } = group;
  const hasPlots = group.hasScores && group.isSequential && group.maxAttempts >= MIN_PLOTTED_ATTEMPTS;
  const colouring = hasPlots && createModelColouring(group);
  const plots = trajectories.map(
    (trajectory) =>
      hasPlots &&
      trajectory.answers.length > 0 &&
      new TrajectoryPlot(trajectory, createScoreLayout(group, trajectory), colouring, selectAnswer),
  );
  const renderTrajectory = (trajectory, index) =>
    html(
      "div",
      { class: "trajectory" },
      describeTrajectory(group, trajectory, selectAnswer),
      plots[index]?.element,
      createStrip(problem, group, trajectory.answers, selectAnswer),
    );
  const content = [
    hasPlots && createLegend(["Score by attempt:", ...createColourLegend(group, colouring), ...createBestScoreLegend(group)]),
    trajectories.map(renderTrajectory),
    group.answers.length > 0 && createStripLegend(group),
  ];
  const navigation = createStripNavigation(trajectories.map(({ answers }) => answers));
  const marker = html("span", { class: "marker" });
  const markSelection = (answer) => {
    navigation.markSelection(answer);
    for (const plot of plots.filter(Boolean)) plot.markSelection(answer, marker, answer && [answer]);
  };
  const firstStuckAnswer = trajectories.find(isStuck)?.answers.find((answer) => isStuckClass(getAnswerClass(answer)));
  return { ...navigation, markSelection, content, defaultAnswer: firstStuckAnswer ?? group.answers[0] };
}

function createStripLegend(group, keyboardHint = "Arrow keys select an answer, and Enter moves to its text.") {
  const screenClasses = getById("problem").classList;
  const clusterCheckbox = html("input", {
    type: "checkbox",
    checked: screenClasses.contains("show-clusters"),
    onchange: (event) => screenClasses.toggle("show-clusters", event.target.checked),
    "data-key": "clusters",
  });
  const createBand = (modifier, text) => html("span", { class: `attractor-band ${modifier}` }, text);
  const modelLabels = group.drawnModels.map((name) => `${abbreviateModel(group, name)} = ${name}`);
  return createLegend([
    group.isPopulation
      ? ["Each block is one ", createTerm("state"), ", and each box is one of its answers."]
      : ["Each box is one ", createTerm("state"), ", with its ", createTerm("final answer"), " above it."],
    group.hasScores && "Below each box is its score, in bold if it is a new best one.",
    group.attractors > 0 && [createBand("lettered", "A"), " in ", createTerm("attractor"), " A"],
    group.attractors > group.lettered_attractors.length && [
      createBand("unlettered", "\u00a0"),
      " in an overlapping attractor",
    ],
    group.answers.some((answer) => answer.is_breakout) && [
      createBand("breakout", "↑"),
      " ",
      createTerm("breakout"),
    ],
    modelLabels.length > 1 && `Models: ${modelLabels.join(", ")}`,
    html("span", { class: "keyboard-hint" }, keyboardHint),
    group.answers.some((answer) => answer.cluster !== null) &&
      html("label", {}, clusterCheckbox, " Show clusters"),
  ]);
}
