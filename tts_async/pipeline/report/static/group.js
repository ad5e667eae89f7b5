// A group is the trajectories of one experiment on one problem. This file links its answers to their parents
// and attractors, and formats their names and labels.

// A trajectory counts as stalled if its final answer does not change from this state on.
const STALL_START_STATE = 4;
// A stuck trajectory has one final answer over at least this many last states.
const STUCK_STATE_COUNT = 3;

const buildPositionKey = ({ seed, step, slot }) => `${seed} ${step} ${slot}`;
const formatExperimentTitle = (experiment) => `${experiment.name} with ${experiment.model}`;

// Return the linked groups of a problem. The first state of a fork's arm has its parents in the source's group.
function linkGroups(storedGroups) {
  const groups = storedGroups.map(linkGroup);
  const findGroup = (label) => label && groups.find((group) => matchesExperiment(group, label));
  for (const group of groups) {
    const { fork } = group;
    if (fork) [fork.sourceGroup, fork.controlGroup] = [fork.source, fork.control].map(findGroup);
    for (const answer of group.answers) {
      const { seed, step, parents } = answer;
      const parentGroup = (step - 1 === fork?.step && fork.sourceGroup) || group;
      answer.parentAnswers = (parents ?? [])
        .map((slot) => parentGroup.answersByPosition.get(buildPositionKey({ seed, step: step - 1, slot })))
        .filter(Boolean);
      for (const parent of answer.parentAnswers) parent.childAnswers.push(answer);
      // Arms are not searched for attractors, but one that keeps a stuck answer must have the colour of its control.
      answer.keepsStuckAnswer =
        Boolean(fork) &&
        answer.parentAnswers.some((parent) => parent.final_id === answer.final_id && isStuckClass(getAnswerClass(parent)));
    }
  }
  return groups;
}

// Return the group that `explorer/trajectories.py` serialized as `storedGroup`, with its answers as objects
// and with references between answers, trajectories and attractors.
function linkGroup(storedGroup) {
  const group = { ...storedGroup, answers: convertToRows(storedGroup.answers) };
  group.answersByPosition = new Map(group.answers.map((answer) => [buildPositionKey(answer), answer]));
  for (const [index, attractor] of group.lettered_attractors.entries())
    attractor.letter = String.fromCharCode(65 + (index % 26));
  const answersBySeed = Map.groupBy(group.answers, (answer) => answer.seed);
  for (const trajectory of group.trajectories) {
    const answers = answersBySeed.get(trajectory.seed) ?? [];
    trajectory.answers = answers;
    trajectory.improvements = group.improvements.filter(({ seed }) => seed === trajectory.seed);
    trajectory.failure = group.failures.find(({ seed }) => seed === trajectory.seed);
    trajectory.finalAttractor = group.lettered_attractors.find(
      ({ attractor }) => attractor === trajectory.ends_in,
    );
    // A chain may have reached its last final answer earlier than those definitions require.
    const lastDifferent = answers.findLast(
      (answer) => answer.slot > 0 || answer.final_id !== answers.at(-1).final_id,
    );
    const latestStart = trajectory.stalled ? STALL_START_STATE : answers.at(-1)?.step - STUCK_STATE_COUNT + 1;
    trajectory.stalledFrom = Math.min(latestStart, (lastDifferent?.step ?? 0) + 1);
    for (const [index, answer] of answers.entries()) {
      Object.assign(answer, { group, trajectory, attempt: index + 1, childAnswers: [] });
      answer.attractors = group.lettered_attractors.filter(({ clusters }) => clusters.includes(answer.cluster));
    }
  }
  group.isTree = group.is_tree;
  group.isPopulation = !group.isTree && group.answers.some((answer) => answer.slot > 0);
  group.maxAttempts = group.trajectories.reduce((maximum, { answers }) => Math.max(maximum, answers.length), 0);
  group.isSequential = group.answers.some((answer) => answer.step > 1);
  group.hasScores = group.improvements.length > 0;
  group.hasOnlyScores = group.hasScores && group.answers.every((answer) => answer.correct === null);
  const scores = group.hasScores ? group.answers.map((answer) => answer.grade_score) : [];
  group.sortedScores = Float64Array.from(scores.filter((score) => score !== null)).sort();
  const drawnModels = new Set(group.answers.map((answer) => answer.drawn));
  group.drawnModels = removeDuplicates([...group.members, ...drawnModels]).filter(
    (name) => name !== null && drawnModels.has(name),
  );
  return group;
}

// Return whether `answer` changed a final answer that another model had just repeated. These are the answers that
// the metric `escape_after_switch` counts.
function isEscapeAfterSwitch({ final_id, drawn, parentAnswers }) {
  const isRepeat = (answer) =>
    answer.final_id !== null &&
    answer.parentAnswers.some((parent) => parent.drawn === answer.drawn && parent.final_id === answer.final_id);
  const repeats = parentAnswers.filter(isRepeat);
  return (
    repeats.length > 0 &&
    ![null, repeats[0].final_id].includes(final_id) &&
    parentAnswers.every((parent) => parent.final_id === repeats[0].final_id) &&
    repeats.every((parent) => parent.drawn !== drawn)
  );
}

// Return the CSS class that colours `answer`. The class names are the ending names of `endings.py`.
function getAnswerClass(answer) {
  if (answer.correct) return "correct";
  const { long_stall, stalledFrom } = answer.trajectory;
  const hasStall = long_stall || isStuck(answer.trajectory);
  const isInStuckRegion = answer.in_attractor || answer.keepsStuckAnswer || (hasStall && answer.step >= stalledFrom);
  if (answer.correct === null) return isInStuckRegion ? "stuck_ungraded" : "ungraded";
  return isInStuckRegion ? "stuck" : "incorrect";
}

const isStuckClass = (name) => name === "stuck" || name === "stuck_ungraded";
const isStuck = (trajectory) => isStuckClass(trajectory.ending);
const joinLetters = (attractors) => attractors.map((attractor) => attractor.letter).join(" and ");
const getClusterClass = (cluster) => (cluster === null ? "" : `cluster-${cluster % 9}`);
const createClusterChip = (cluster) =>
  html("span", { class: `cluster ${getClusterClass(cluster)}` }, cluster ?? "·");
const renderFinalAnswer = (problem, answer) =>
  html("span", { class: "final" }, renderText(problem, answer.final));

// Return a phrase that names the attractors that contain `answer`, or null if it is in none.
function describeAttractorMembership(answer) {
  if (!answer.in_attractor) return null;
  return answer.attractors.length
    ? `in attractor ${joinLetters(answer.attractors)}`
    : `in ${UNLETTERED_ATTRACTOR}`;
}

// Return the first one or two letters of `model` if they are unique in `group`, or else "m1", "m2" and so on.
// Leading words that all models share are skipped, so "gemini-2.5-pro" beside "gemini-2.5-flash" is "p".
function abbreviateModel(group, model) {
  const models = group.drawnModels;
  const splitWords = (name) => name.toLowerCase().split(/[-_/: ]/);
  const firstDifference = splitWords(models[0]).findIndex((word, index) =>
    models.some((name) => splitWords(name)[index] !== word),
  );
  const getPrefix = (name, length) =>
    [...(splitWords(name).slice(Math.max(0, firstDifference)).join("") || name)].slice(0, length).join("");
  const uniqueLength = [1, 2].find(
    (length) => removeDuplicates(models.map((name) => getPrefix(name, length))).length === models.length,
  );
  return uniqueLength ? getPrefix(model, uniqueLength) : `m${models.indexOf(model) + 1}`;
}

function describeGrade(answer) {
  if (answer.correct !== null) return answer.correct ? "correct" : "incorrect";
  const reasons = {
    scored: "no verdict",
    no_gold: "no gold answer",
    error: "grader error",
    timeout: "grader timed out",
  };
  return reasons[answer.outcome] ?? "not graded yet";
}

// Return whether the score of `answer` is all that there is to say about its grade.
const hasOnlyScore = ({ group, outcome }) => group.hasOnlyScores && !["error", "timeout"].includes(outcome);

function describeScore({ group, grade_score }) {
  if (grade_score === null) return group.hasOnlyScores && "no score";
  return group.hasScores && `score ${formatScore(grade_score)}`;
}

const formatPosition = (position, showSlot) =>
  `Seed ${position.seed}, state ${position.step}${showSlot ? `, slot ${position.slot}` : ""}`;

// Return the position of `answer` within its trajectory. The step of a tree's answer is its depth.
function formatState({ group, step, slot, attempt }) {
  if (group.isTree) return `attempt ${formatNumber(attempt)} at depth ${step}`;
  return `state ${step}${group.isPopulation ? `, slot ${slot}` : ""}`;
}

const formatAnswerPosition = (answer) => `Seed ${answer.seed}, ${formatState(answer)}`;

// Return a one-line description of `answer`, as plain text.
function describeAnswer(problem, answer) {
  const { group } = answer;
  const details = [
    answer.final !== null && !group.hasOnlyScores && truncateText(getRawText(problem, answer.final)),
    !hasOnlyScore(answer) && describeGrade(answer),
    describeScore(answer),
    answer.drawn && `by ${answer.drawn}`,
    describeAttractorMembership(answer),
    answer.is_breakout && "a breakout",
  ];
  return `${formatAnswerPosition(answer)}: ${details.filter(Boolean).join(", ")}`;
}

// Return the first of `answers` with the highest score, or else the first correct one, or else the first one.
function findBestAnswer(answers) {
  const getRank = ({ grade_score, correct }) => grade_score ?? (correct ? Infinity : -Infinity);
  return answers.reduce((best, answer) => (getRank(answer) > getRank(best) ? answer : best), answers[0]);
}

// Return the problem, experiment and position of `answer`, for lists that span several groups.
function formatAnswerTitle(answer) {
  const position = formatPosition(answer, answer.slot > 0).toLowerCase();
  return [truncateText(answer.problem), formatExperimentTitle(answer), position].join(" · ");
}

// Return the first of `answers` that has their most common final answer, or undefined if none has one.
function findModalAnswer(answers) {
  const answersByFinal = Map.groupBy(
    answers.filter((answer) => answer.final !== null),
    (answer) => answer.final_id,
  );
  return [...answersByFinal.values()].sort((a, b) => b.length - a.length)[0]?.[0];
}
