// The view of a fork: for each seed, the shared prefix, and beside it one strip for each arm.

const FORK_OUTCOME_LABELS = {
  recovered: "recovered",
  not_recovered: "did not recover",
  regressed: "became incorrect",
  stayed_correct: "stayed correct",
};

// Return the first arm among `groups` that has the fork point `origin`.
const findForkArm = (groups, origin) => groups.find(({ fork }) => fork && fork.origin === origin);

// Return an arm among `groups` that recovered a trajectory, or else one that has any.
const findPreferredArm = (groups) =>
  groups.find(({ trajectories }) => trajectories.some(({ outcome }) => outcome === "recovered")) ??
  groups.find(({ fork, trajectories }) => fork && trajectories.length);

const listForkArms = (groups, origin) => groups.filter(({ fork }) => fork?.origin === origin);

const formatForkName = ({ step, where }, sourceName) =>
  `Fork of ${sourceName}${where === "all" ? "" : `, if ${where}`} at state ${step}`;

// Return the entries of the grid: `groups`, with the arms of each fork merged into one under its source's model.
// The `entryGroups` of an entry are the groups that it stands for, and the first one opens when it is selected.
function mergeForkArms(groups) {
  const groupsByEntry = Map.groupBy(groups, (group) => (group.fork?.sourceGroup ? group.fork.origin : group));
  return [...groupsByEntry.values()].map((arms) => {
    const [first] = arms;
    if (!first.fork?.sourceGroup) return { ...first, entryGroups: arms };
    return {
      ...first,
      name: formatForkName(first.fork, first.fork.sourceGroup.name),
      model: first.fork.sourceGroup.model,
      trajectories: arms.flatMap(({ trajectories }) => trajectories),
      answers: arms.flatMap(({ answers }) => answers),
      maxAttempts: Math.max(...arms.map(({ maxAttempts }) => maxAttempts)),
      sortedScores: Float64Array.from(arms.flatMap(({ sortedScores }) => [...sortedScores])).sort(),
      entryGroups: removeDuplicates([findPreferredArm(arms) ?? first, ...arms]),
    };
  });
}

// Return the model setting of `group`. An arm that shares it with another of `groups` also gets its own name.
function formatArmName(group, groups) {
  const others = groups.filter((other) => other !== group && other.model === group.model);
  if (!group.fork || !others.length) return group.model;
  const method = others.some((other) => other.method !== group.method) && group.method;
  const variant = group.variant.replace(group.fork.origin, "").trim();
  return [method, variant, group.model].filter(Boolean).join("/");
}

// Return a row for each continuation of `seed`, with the control first. The source's own later states are one.
function listForkRows(arms, source, seed) {
  const { step } = arms[0].fork;
  const controls = arms.map(({ fork }) => fork.controlGroup);
  const rows = arms.flatMap((group) =>
    group.trajectories
      .filter((trajectory) => trajectory.seed === seed)
      .map((trajectory) => ({ ...trajectory, group, isControl: controls.includes(group) })),
  );
  const sourceAnswers = source.answers.filter((answer) => answer.seed === seed && answer.step > step);
  if (sourceAnswers.length) {
    const outcome = rows.find(({ group }) => group.fork.controlGroup === source)?.control_outcome;
    rows.unshift({ group: source, answers: sourceAnswers, outcome, isControl: controls.includes(source) });
  }
  return rows.sort((a, b) => b.isControl - a.isControl);
}

// Return the view of all arms that share the fork point of `arm`, which has at least one trajectory.
function createForkView(problem, groups, arm, selectAnswer) {
  const { origin, step, sourceGroup: source } = arm.fork;
  const arms = listForkArms(groups, origin);
  const seeds = removeDuplicates(arms.flatMap(({ trajectories }) => trajectories.map(({ seed }) => seed)));
  const strips = [];
  const renderSeed = (seed) => {
    const prefix = source.answers.filter((answer) => answer.seed === seed && answer.step <= step);
    const rows = listForkRows(arms, source, seed);
    strips.push(...rows.map(({ answers }, index) => (index ? answers : [...prefix, ...answers])));
    const renderRow = ({ group, answers, outcome, isControl, failure }) => [
      html(
        "p",
        {},
        html("strong", {}, formatArmName(group, rows.map((row) => row.group))),
        isControl && [" (", createTerm("control"), ")"],
        outcome && html("span", { class: `outcome ${outcome}` }, FORK_OUTCOME_LABELS[outcome]),
        failure && html("span", { class: "outcome" }, describeFailure(failure)),
      ),
      createStrip(problem, group, answers, selectAnswer),
    ];
    return html(
      "div",
      { class: "trajectory fork" },
      html(
        "div",
        { class: "prefix" },
        html("p", {}, html("strong", {}, `Seed ${seed}`), ": the shared prefix"),
        createStrip(problem, source, prefix, selectAnswer),
      ),
      html("div", { class: "arms" }, rows.map((row) => html("div", {}, renderRow(row)))),
    );
  };
  const content = [
    seeds.sort((a, b) => a - b).map(renderSeed),
    createStripLegend(source, "← and → select a state, ↑ and ↓ an arm, and Enter moves to the answer's text."),
  ];
  const recovered = arm.trajectories.find(({ outcome }) => outcome === "recovered");
  const title = formatForkName(arm.fork, formatExperimentTitle(source));
  return { ...createStripNavigation(strips), content, title, origin, defaultAnswer: (recovered ?? arm).answers[0] };
}

function describeFork({ fork }) {
  if (!fork.sourceGroup) return "This arm of a fork continues an experiment that has no answers here.";
  return [
    `Each ${fork.where === "all" ? "" : `${fork.where} `}trajectory was `,
    createTerm("fork", "forked"),
    ` after state ${fork.step}. All arms continue from the same answers.`,
  ];
}
