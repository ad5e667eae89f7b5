// The problem table and its filters. Its counts are of the trajectories of the selected experiments.

const PROBLEM_PAGE_SIZE = 100;
// The counts that `explorer/problems.py` provides for each problem and experiment, and three flags that
// `loadProblemTable` derives from them.
const COUNT_FIELDS = [
  "seeds",
  "finished",
  "sequential",
  "graded",
  "solved",
  "correct",
  "stuck",
  "regressed",
  "breakouts",
  "switches",
  "forked",
  "recoverable",
  "recovered",
  "allStuck",
  "onlyMix",
  "onlyPrimary",
];
// `show` says what a problem that is opened from the filtered table shows first.
const OUTCOME_FILTERS = {
  stuck: { label: "Some got stuck", test: (problem) => problem.stuck },
  all_stuck: { label: "All seeds of an experiment got stuck", test: (problem) => problem.allStuck },
  regressed: { label: "Solved, then ended incorrect", test: (problem) => problem.regressed },
  solved: { label: "Solved", test: (problem) => problem.solved },
  unsolved: { label: "Never solved", test: (problem) => problem.graded && !problem.solved },
  correct: { label: "All ended correct", test: (problem) => problem.seeds && problem.correct === problem.seeds },
  breakouts: { label: "Has a breakout", test: (problem) => problem.breakouts },
  switches: { label: "A model switch left a repeated answer", test: (problem) => problem.switches, show: "switch" },
  forked: { label: "Forked", test: (problem) => problem.forked, show: "fork" },
  recovered: { label: "An arm of a fork recovered", test: (problem) => problem.recovered, show: "fork" },
  mix_only: { label: "Only a mix solved it", test: (problem) => problem.onlyMix },
  primary_only: { label: "Only its primary model solved it", test: (problem) => problem.onlyPrimary },
  unfinished: { label: "Unfinished", test: (problem) => problem.finished < problem.seeds },
};
// The columns that show one count as a share of another.
const SHARE_COLUMNS = {
  solved: { title: "Solved", denominator: "graded" },
  correct: { title: "Ended correct", denominator: "graded" },
  stuck: { title: "Stuck", denominator: "sequential" },
  recovered: { title: "Recovered in forks", denominator: "recoverable" },
};
const collator = new Intl.Collator("en", { numeric: true });

const renewFindSignal = createSignalFactory();

let problemTable = null;
// The problems whose question matches the text filter after its preview, as JSON keys.
let questionMatches = { keys: new Set() };
// The state of the table when it was last drawn. The problem screen's arrow buttons step through `problems`.
let problemListState = { params: {}, problems: null };

// Load and return `problemTable`, or return null if the page has no problem table.
async function loadProblemTable() {
  const table = await dataSource.loadDocument("problems");
  if (!table) return null;
  const problems = convertToRows(table.problems).map((problem, row) => ({ ...problem, row, cells: [] }));
  const mixPairs = table.pairs.filter(({ kind }) => kind === "mix_vs_primary");
  const collectSolvedKeys = (column) =>
    new Set(mixPairs.flatMap((pair) => pair[column].flatMap((id) => [`${pair.experiment} ${id}`, `${pair.other} ${id}`])));
  const [onlyMixKeys, onlyPrimaryKeys] = ["only_this", "only_other"].map(collectSolvedKeys);
  for (const cell of convertToRows(table.cells)) {
    const key = `${cell.experiment} ${problems[cell.row].id}`;
    cell.allStuck = cell.stuck > 0 && cell.stuck === cell.seeds;
    [cell.onlyMix, cell.onlyPrimary] = [onlyMixKeys.has(key), onlyPrimaryKeys.has(key)];
    problems[cell.row].cells.push(cell);
  }
  // In report.html, list the problems with replies first, then those with only strips, then the rest.
  for (const problem of IS_SERVED ? [] : problems) {
    const key = { benchmark: problem.benchmark, problem: problem.id };
    problem.includesStrips = dataSource.hasDocument("problem", key);
    problem.includesReplies = problem.cells.some((cell) =>
      dataSource.hasDocument("steps", { ...table.experiments[cell.experiment], ...key }),
    );
  }
  const getPriority = (problem) => (problem.includesReplies ? 2 : problem.includesStrips ? 1 : 0);
  problems.sort((a, b) => getPriority(b) - getPriority(a));
  const hasScores = table.cells.best_score.some((score) => score !== null);
  const hasOnlyScores = hasScores && !table.cells.graded.some(Boolean);
  const shareColumns = Object.entries(SHARE_COLUMNS).filter(([column]) =>
    column === "recovered" ? table.cells.forked.some(Boolean) : !hasOnlyScores,
  );
  problemTable = { ...table, problems, hasScores, shareColumns };
  return problemTable;
}

// Update `questionMatches` for `text`. The promise is rejected with an AbortError if a later call replaces it.
async function findQuestionMatches(text) {
  const signal = renewFindSignal();
  const { problems, maxLength } = text ? await dataSource.findLongQuestions(text, signal) : { problems: [] };
  signal.throwIfAborted();
  questionMatches = { keys: new Set(problems.map((problem) => JSON.stringify(problem))), maxLength };
}

// Return whether `experiment` has every value that `params` specifies.
const matchesExperiment = (experiment, params) =>
  EXPERIMENT_FIELDS.every((name) => (params[name] ?? experiment[name]) === experiment[name]);

// Return dropdowns for the benchmark, method and model. A dropdown that offers no choice is omitted.
function createExperimentFilters(experiments, params, updateParams) {
  const listOptions = (name) =>
    removeDuplicates(experiments.map((experiment) => experiment[name])).map((value) => [value, value]);
  const encodeMethod = ({ method, variant }) =>
    method == null ? null : JSON.stringify([method, variant ?? ""]);
  const methods = [...new Map(experiments.map((experiment) => [encodeMethod(experiment), experiment.name]))];
  const createFilter = (label, options, value, onchange) =>
    (options.length > 1 || value != null) &&
    createDropdown(label, [[null, "All"], ...options], value, onchange);
  return [
    createFilter("Benchmark", listOptions("benchmark"), params.benchmark, (benchmark) =>
      updateParams({ benchmark }),
    ),
    createFilter("Method", methods, encodeMethod(params), (value) => {
      const [method, variant] = JSON.parse(value) ?? [];
      updateParams({ method, variant });
    }),
    createFilter("Model", listOptions("model"), params.model, (model) => updateParams({ model })),
  ];
}

// Return the pair of experiments that `params` compares, if any. Links under tables and figures set it.
function findComparedPair(table, params) {
  if (!params.outcome?.startsWith("only_")) return undefined;
  const otherParams = {
    ...params,
    method: params.other_method,
    variant: params.other_variant,
    model: params.other_model,
  };
  return table.pairs.find(
    (pair) =>
      matchesExperiment(table.experiments[pair.experiment], params) &&
      matchesExperiment(table.experiments[pair.other], otherParams),
  );
}

// Return the problems that pass the filters in `params`, sorted, with their counts summed over the selected
// experiments. The parameter `is.NAME` filters on the problem file's column NAME.
function selectProblems(table, params) {
  const isSelected = table.experiments.map((experiment) => matchesExperiment(experiment, params));
  const exclusiveIds = new Set(findComparedPair(table, params)?.[params.outcome] ?? []);
  const matchesOutcome = params.outcome?.startsWith("only_")
    ? (problem) => exclusiveIds.has(problem.id)
    : (OUTCOME_FILTERS[params.outcome]?.test ?? (() => true));
  const filteredColumns = table.columns.filter(([name]) => params[`is.${name}`] != null);
  const matchesColumns = ({ row }) =>
    filteredColumns.every(([name, values]) => values[row].map(String).includes(params[`is.${name}`]));
  const pattern = params.find && buildSearchPattern(params.find);
  const matchesText = ({ benchmark, id, question, row }) => {
    if (!pattern || questionMatches.keys.has(JSON.stringify([benchmark, id]))) return true;
    const columnValues = table.columns.flatMap(([, values]) => values[row]);
    return pattern.test([id, getRawText(table, question), ...columnValues].join("\n"));
  };
  const addCounts = (problem) => {
    const cells = problem.cells.filter((cell) => isSelected[cell.experiment]);
    const sums = COUNT_FIELDS.map((name) => [name, cells.reduce((sum, cell) => sum + cell[name], 0)]);
    const scores = cells.map((cell) => cell.best_score).filter((score) => score !== null);
    return { ...problem, ...Object.fromEntries(sums), best_score: scores.length ? Math.max(...scores) : null };
  };
  const problems = table.problems
    .filter(matchesColumns)
    .filter(matchesText)
    .map(addCounts)
    .filter((problem) => (problem.seeds || problem.forked) && matchesOutcome(problem));
  return params.sort ? sortProblems(table, problems, params.sort) : problems;
}

// Sort by the column that `order` names; a leading "-" means descending. Unknown values always come last.
function sortProblems(table, problems, order) {
  const [column, sign] = order[0] === "-" ? [order.slice(1), -1] : [order, 1];
  const customValues = table.columns.find(([name]) => `is.${name}` === column)?.[1];
  const getSortValue = (problem) => {
    if (customValues) return customValues[problem.row][0];
    if (!Object.hasOwn(SHARE_COLUMNS, column)) return problem[column];
    const total = problem[SHARE_COLUMNS[column].denominator];
    return total ? problem[column] / total : null;
  };
  const compareValues = (a, b) =>
    typeof a === "number" && typeof b === "number" ? a - b : collator.compare(a, b);
  return problems
    .map((problem) => [getSortValue(problem), problem])
    .sort(([a], [b]) => (a == null || b == null ? (a == null) - (b == null) : sign * compareValues(a, b)))
    .map(([, problem]) => problem);
}

function createShareCell(count, total, barClass) {
  if (!total) return html("td", { class: "number" }, "–");
  const bar = svg("rect", { class: barClass, width: `${(100 * count) / total}%`, height: "100%" });
  return html(
    "td",
    { class: "number" },
    `${formatNumber(count)} of ${formatNumber(total)}`,
    svg("svg", { class: "share-bar", "aria-hidden": true }, bar),
  );
}

function createProblemRow(table, problem, params, showBenchmark) {
  const key = { ...pickFields(params, EXPERIMENT_FIELDS), benchmark: problem.benchmark, problem: problem.id };
  const href = buildScreenUrl("problem", { ...key, show: OUTCOME_FILTERS[params.outcome]?.show });
  const name = dataSource.hasDocument("problem", key)
    ? html("a", { href, "data-key": problem.row }, truncateText(problem.id))
    : truncateText(problem.id);
  const annotations = [
    showBenchmark && truncateText(problem.benchmark),
    problem.finished < problem.seeds && "unfinished",
    problem.includesReplies && createSampleNotice().children.length > 0 && "with replies",
  ];
  return html(
    "tr",
    {},
    html("th", { scope: "row" }, name, html("small", {}, joinChildren(annotations, " · "))),
    table.hasScores &&
      html("td", { class: "number" }, problem.best_score === null ? "–" : formatScore(problem.best_score)),
    table.shareColumns.map(([column, { denominator }]) =>
      createShareCell(problem[column], problem[denominator], column === "stuck" ? "stuck" : "correct"),
    ),
    table.cells.breakouts.some(Boolean) &&
      html("td", { class: "number" }, problem.finished ? formatNumber(problem.breakouts) : "–"),
    table.columns.map(([, values]) =>
      html("td", { class: "custom-column" }, truncateText(values[problem.row].join(", "))),
    ),
    html(
      "td",
      { class: "question-preview" },
      html("div", { class: "text" }, renderText(table, problem.question)),
    ),
  );
}

function createProblemFilters(table, params, updateParams) {
  const pair = findComparedPair(table, params);
  const outcomeOptions = [
    [null, "All"],
    ...Object.entries(OUTCOME_FILTERS)
      .filter(([, { show }]) => show !== "fork" || table.cells.forked.some(Boolean))
      .map(([name, { label }]) => [name, label]),
  ];
  if (pair) outcomeOptions.push(["only_this", "Only this solved it"], ["only_other", "Only the other solved it"]);
  const createColumnFilter = ([name, values]) => {
    const levels = removeDuplicates(values.flat().map(String)).sort(collator.compare);
    if (levels.length < 2 || levels.length > 100) return null;
    const options = [[null, "All"], ...levels.map((level) => [level, level])];
    const onchange = (value) => updateParams({ [`is.${name}`]: value });
    return createDropdown(truncateText(name), options, params[`is.${name}`], onchange);
  };
  // Selecting another experiment ends the comparison of a pair.
  const clearedPair = pair && { outcome: null, other_method: null, other_variant: null, other_model: null };
  return [
    createDropdown("Outcome", outcomeOptions, params.outcome, (outcome) => updateParams({ outcome })),
    createExperimentFilters(table.experiments, params, (changes) => updateParams({ ...clearedPair, ...changes })),
    table.columns.map(createColumnFilter),
  ];
}

function createProblemHeaderRow(table, params, updateParams) {
  const createHeader = (title, column, className, descendingFirst = false) => {
    const order = { [column]: "ascending", [`-${column}`]: "descending" }[params.sort];
    const nextIsDescending = order ? order === "ascending" : descendingFirst;
    const onclick = () => updateParams({ sort: nextIsDescending ? `-${column}` : column });
    const button = createLinkButton(title, onclick, { class: "sort", "data-key": `sort ${column}` });
    return html("th", { scope: "col", class: className, "aria-sort": order }, button);
  };
  return html(
    "tr",
    {},
    createHeader("Problem", "id"),
    table.hasScores && createHeader("Best score", "best_score", "number", true),
    table.shareColumns.map(([column, { title }]) => createHeader(title, column, "number", true)),
    table.cells.breakouts.some(Boolean) && createHeader("Breakouts", "breakouts", "number", true),
    table.columns.map(([name]) => createHeader(truncateText(name), `is.${name}`)),
    html("th", { scope: "col" }, "Question"),
  );
}

function describeComparedPair(table, params) {
  const pair = findComparedPair(table, params);
  if (!pair) return null;
  const first = formatExperimentTitle(table.experiments[pair.experiment]);
  const second = formatExperimentTitle(table.experiments[pair.other]);
  const [solver, nonSolver] = params.outcome === "only_this" ? [first, second] : [second, first];
  return (
    ` Each was solved by at least one seed of ${solver} and by no seed of ${nonSolver}, at equal seeds and ` +
    `attempts. The counts are for ${first}.`
  );
}

function createProblemTableCaption(table) {
  return html(
    "p",
    { class: "caption" },
    table.hasScores && "The best score is the highest of any answer in the selected experiments. ",
    table.shareColumns.some(([column]) => column === "solved") && [
      ["The counts show how many ", createTerm("trajectory", "trajectories"), " of the selected experiments "],
      [createTerm("solved"), " the problem, ", createTerm("ended correct"), " or got ", createTerm("stuck"), ". "],
    ],
    table.cells.forked.some(Boolean) && [
      ["The arms of a ", createTerm("fork"), " are counted separately, by how many "],
      [createTerm("recovery", "recovered"), ". "],
    ],
    table.cells.breakouts.some(Boolean) && [
      "A ",
      createTerm("breakout"),
      " is an answer with which another model left an attractor.",
    ],
  );
}

async function openProblemsScreen(params) {
  const screen = getById("problems");
  if (!(await loadProblemTable())) return setChildren(screen, createNote("This page includes only one problem."));
  await findQuestionMatches(params.find);
  if (params.outcome && !Object.hasOwn(OUTCOME_FILTERS, params.outcome) && !findComparedPair(problemTable, params))
    extendLinkNotice(`These results have no outcome “${params.outcome}” for the link's experiments.`);
  const [filters, status, tableHead, tableBody, footer] = ["div", "p", "thead", "tbody", "p"].map((tag) =>
    html(tag),
  );
  status.role = "status";
  let rowLimit = problemListState.rowLimit ?? PROBLEM_PAGE_SIZE;
  const drawTable = () => {
    const table = problemTable;
    const problems = selectProblems(table, params);
    const showBenchmark = removeDuplicates(table.experiments.map(({ benchmark }) => benchmark)).length > 1;
    problemListState = { params, problems, rowLimit, drawTable };
    setChildren(filters, createProblemFilters(table, params, updateParams));
    setChildren(
      status,
      `${formatNumber(problems.length)} of ${formatCount(table.problems.length, "problem")}.`,
      describeComparedPair(table, params),
      questionMatches.maxLength &&
        ` This page includes only the first ${formatNumber(questionMatches.maxLength)} characters of a question.`,
    );
    setChildren(tableHead, createProblemHeaderRow(table, params, updateParams));
    setChildren(
      tableBody,
      problems.slice(0, rowLimit).map((problem) => createProblemRow(table, problem, params, showBenchmark)),
    );
    setChildren(footer, problems.length > rowLimit && createButton("Show more", showMoreRows));
  };
  const updateParams = (changes) => {
    params = { ...params, ...changes };
    rowLimit = PROBLEM_PAGE_SIZE;
    replaceUrl("problems", params);
    drawTable();
  };
  const showMoreRows = () => {
    const firstNewRow = rowLimit;
    rowLimit += 2 * PROBLEM_PAGE_SIZE;
    drawTable();
    tableBody.rows[firstNewRow].querySelector("a")?.focus();
  };
  const findInput = html("input", {
    type: "search",
    value: params.find,
    maxlength: 1000,
    oninput: () =>
      findQuestionMatches(findInput.value).then(() => updateParams({ find: findInput.value || null }), showError),
  });
  setChildren(
    screen,
    html("h1", {}, "Problems"),
    createProblemTableCaption(problemTable),
    createSampleNotice(),
    html("div", { class: "filters" }, createField("Find", findInput), filters),
    status,
    html(
      "div",
      { class: "scroll", tabindex: 0, role: "group", "aria-label": "Problems" },
      html("table", {}, tableHead, tableBody),
    ),
    footer,
  );
  drawTable();
}

async function updateProblemsScreen() {
  await findQuestionMatches(problemListState.params.find);
  // Redrawing would close an open dropdown.
  if ((await loadProblemTable()) && !document.activeElement.matches("select")) problemListState.drawTable?.();
}
