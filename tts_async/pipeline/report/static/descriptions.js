// Sentences that describe a group's trajectories, attractors and breakouts.

// Why a group was not searched for attractors, by its status in the `groups` table.
const UNSEARCHED_REASONS = {
  not_analysed: "These answers have not been analysed yet.",
  unfinished: "This group was unfinished at the time of the analysis, so it was not searched for attractors.",
  not_embedded: "Some answers of this group are not embedded, so it was not searched for attractors.",
  too_small: "This group has too few answers to contain an attractor.",
  not_searched: "The attractor search exceeded its work limit on this group, so there is no result.",
  scores_only: "These answers have only scores, so they were not searched for attractors.",
  independent: "These answers are independent samples: each was generated without seeing the others.",
  stopping: "These trajectories stop when their answers agree, so they were not searched for attractors.",
};
const UNLETTERED_ATTRACTOR = "one of the overlapping attractors (pale band)";
const MAX_LISTED_ANSWERS = 100;
const ENDING_LABELS = {
  correct: "ended correct",
  stuck: "stuck",
  stuck_ungraded: "stuck",
  incorrect: "ended incorrect",
  ungraded: "ended",
};

function describeGroup(group) {
  if (group.fork) return group.trajectories.length ? describeFork(group) : "No trajectory of this problem has been forked.";
  if (!group.answers.length) return "No answers have arrived yet.";
  if (group.isTree && !group.has_generation_order)
    return "The order of generation is unknown, so the attempts are numbered by depth.";
  if (group.isTree && group.status === "not_searched") return "This group is too large for the attractor search.";
  if (group.status !== "searched") return UNSEARCHED_REASONS[group.status];
  const lastStep = group.answers.reduce((maximum, answer) => Math.max(maximum, answer.step), 0);
  return [
    [formatCount(group.answers.length, "answer"), ", "],
    [createTerm("cluster", formatCount(group.clusters, "cluster")), ", "],
    [createTerm("attractor", formatCount(group.attractors, "attractor")), "."],
    group.attractors > group.lettered_attractors.length &&
      " They overlap, so only those in which a trajectory ends, and those disjoint from them, have a letter.",
    group.states_searched < lastStep && ` Only the first ${group.states_searched} states were searched.`,
    group.short && group.attractors > 0 && " In chains this short, drift alone can form an attractor.",
  ];
}

// Return "a correct answer" or "no correct answer", or undefined if it is unknown which `attractor` contains.
const describeContents = (attractor) =>
  ({ true: "a correct answer", false: "no correct answer" })[attractor?.holds_correct];

// Return a relative clause about the contents of `attractor`, or "" if they are unknown.
function formatContentsClause(attractor) {
  const contents = describeContents(attractor);
  return contents ? `, which contains ${contents}` : "";
}

function describeFailure({ step, role, drawn, cause }) {
  const call = joinChildren(["The", role, "call", drawn && `to ${drawn}`], " ").flat().join("");
  return `${call} in state ${step} failed (${cause}). Running the job again retries it.`;
}

// Return sentences on the best score of `trajectory` and on its last plateau, or null if it has no score.
function describeBestScore({ answers, improvements }, selectAnswer) {
  if (!improvements.length) return null;
  const best = findBestAnswer(answers);
  const { attempt, plateau_length: plateauLength } = improvements.at(-1);
  const gain = best.attempt > attempt ? "It gained under 0.01%" : "No improvement";
  return [
    "Best score ",
    createLinkButton(formatScore(best.grade_score), () => selectAnswer(best), { tabindex: -1 }),
    ` at attempt ${formatNumber(best.attempt)} of ${formatNumber(answers.length)}.`,
    plateauLength && best.group.isSequential && ` ${gain} in the last ${formatCount(plateauLength, "attempt")}.`,
  ];
}

function describeTrajectory(group, trajectory, selectAnswer) {
  const { finalAttractor, ending } = trajectory;
  const sentences = [describeBestScore(trajectory, selectAnswer)];
  if (trajectory.failure) sentences.push(describeFailure(trajectory.failure));
  else if (ending === "unfinished") sentences.push(`${formatCount(trajectory.answers.length, "answer")} so far.`);
  const stepName = group.isTree ? "attempt" : "state";
  if (trajectory.entry_step != null) {
    const endLocation = finalAttractor
      ? `in ${finalAttractor.letter}${formatContentsClause(finalAttractor)}`
      : "outside any attractor";
    sentences.push(`Entered an attractor at ${stepName} ${trajectory.entry_step} and ended ${endLocation}.`);
  }
  if (trajectory.stalled || isStuck(trajectory)) {
    const subject = group.isPopulation ? "the most common final answer" : "the final answer";
    const sentence = `${subject} is the same from state ${trajectory.stalledFrom} on.`;
    sentences.push(trajectory.stalled ? `Stalled: ${sentence}` : capitalizeText(sentence));
  }
  if (trajectory.solved)
    sentences.push(
      group.isSequential
        ? `First correct at ${stepName} ${trajectory.solved_step}.`
        : "At least one sample was correct.",
    );
  else if (trajectory.solved === false) sentences.push("Never solved the problem.");
  // A tree has no last state, and without verdicts "ended" would say nothing.
  const hasEnding = !group.isTree && !(group.hasOnlyScores && ending === "ungraded");
  const label = trajectory.failure ? "failed" : hasEnding && ENDING_LABELS[ending];
  const heading = joinChildren([`Seed ${trajectory.seed}`, label], ": ");
  return html("p", {}, html("strong", {}, heading, ". "), joinChildren(sentences, " "));
}

function createAttractorList(problem, group, selectAnswer) {
  if (!(group.attractors > 0)) return null;
  const createItem = (attractor) => {
    const modalAnswer = findModalAnswer(group.answers.filter((answer) => answer.attractors.includes(attractor)));
    const contents = describeContents(attractor);
    const escapeClause =
      attractor.escape === null ? "" : `; ${Math.round(100 * attractor.escape)}% of the steps from it leave it`;
    return html(
      "li",
      {},
      html("span", { class: "attractor-band lettered" }, attractor.letter),
      ` ${formatCount(attractor.answers, "answer")}${escapeClause}.`,
      contents && ` Contains ${contents}.`,
      modalAnswer && [
        " Most common final answer: ",
        createLinkButton(renderFinalAnswer(problem, modalAnswer), () => selectAnswer(modalAnswer)),
        ".",
      ],
      attractor.clusters.length > 1 ? " Clusters " : " Cluster ",
      joinChildren(attractor.clusters.map(createClusterChip), " "),
    );
  };
  return [html("h3", {}, "Attractors"), html("ul", {}, group.lettered_attractors.map(createItem))];
}

// Return which attractors the breakout `answer` left and entered, and whether it is correct.
function describeBreakout(answer) {
  const parents = answer.parentAnswers;
  const exitedAttractors = removeDuplicates(parents.flatMap((parent) => parent.attractors)).filter(
    (attractor) => !answer.attractors.includes(attractor),
  );
  const parentModels = removeDuplicates(parents.filter((parent) => parent.in_attractor).map(({ drawn }) => drawn));
  const origin = exitedAttractors.length ? `attractor ${joinLetters(exitedAttractors)}` : UNLETTERED_ATTRACTOR;
  let destination = "an answer outside any attractor";
  if (answer.in_attractor) {
    destination = answer.attractors.length
      ? `attractor ${joinLetters(answer.attractors)}`
      : UNLETTERED_ATTRACTOR;
    if (answer.attractors.length === 1) destination += formatContentsClause(answer.attractors[0]);
  }
  const grade = answer.correct === null ? "" : ` The answer is ${describeGrade(answer)}.`;
  const previousModels = parentModels.join(" and ");
  return `${answer.drawn} took over from ${previousModels} and moved from ${origin} to ${destination}.${grade}`;
}

// Return a list under `heading` with a button and a description for each of `answers`, or null if there are none.
function createAnswerList(heading, answers, describeItem, selectAnswer) {
  if (!answers.length) return null;
  const createItem = (answer) =>
    html(
      "li",
      {},
      createLinkButton(formatAnswerPosition(answer), () => selectAnswer(answer)),
      ": ",
      describeItem(answer),
    );
  return [
    html("h3", {}, heading),
    html("ul", {}, answers.slice(0, MAX_LISTED_ANSWERS).map(createItem)),
    answers.length > MAX_LISTED_ANSWERS && createNote(`These are the first of ${formatNumber(answers.length)}.`),
  ];
}

function createBreakoutList(group, selectAnswer) {
  const breakouts = group.answers.filter((answer) => answer.is_breakout);
  return createAnswerList(createTerm("breakout", "Breakouts"), breakouts, describeBreakout, selectAnswer);
}

function createSwitchList(problem, group, selectAnswer) {
  const describeSwitch = (answer) => [
    [`${answer.drawn} changed `, renderFinalAnswer(problem, answer.parentAnswers[0])],
    [" to ", renderFinalAnswer(problem, answer), ` (${describeGrade(answer)}).`],
  ];
  const switches = group.answers.filter(isEscapeAfterSwitch);
  return createAnswerList("Model switches that left a repeated answer", switches, describeSwitch, selectAnswer);
}
