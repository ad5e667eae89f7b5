// The screen of one problem: its question, the grid of its experiments, a view of the selected experiment
// and the answer panel.
//
// `strips.js`, `trees.js` and `forks.js` each create a view. A view has its `content`, its `defaultAnswer`, and
// the methods `markSelection(answer)`, `getButton(answer)` and `findAnswerForKey(answer, key)`.

const METHOD_AND_MODEL_FIELDS = ["method", "variant", "model"];

// Return [the position that `params` names in `matchingGroups`, a notice if the link cannot be followed exactly].
function resolveLinkedPosition(params, matchingGroups) {
  if (!matchingGroups.length)
    return [null, "This problem has no experiment with the link's method and model, so another one is shown."];
  if (POSITION_FIELDS.every((name) => params[name] === undefined)) return [];
  const suffix = "so the selected answer may not be the one that it refers to.";
  if (matchingGroups.length > 1) return [null, `The link matches several experiments, ${suffix}`];
  const [{ isPopulation, isTree, trajectories }] = matchingGroups;
  const defaults = { slot: isPopulation || isTree ? null : 0, seed: trajectories.length === 1 ? trajectories[0].seed : null };
  const values = { ...defaults, ...params };
  const invalidNames = POSITION_FIELDS.filter((name) => !/^\d{1,9}$/.test(values[name]));
  if (invalidNames.length) return [null, `The link has no valid ${invalidNames.join(" or ")}, ${suffix}`];
  return [Object.fromEntries(POSITION_FIELDS.map((name) => [name, Number(values[name])]))];
}

class ProblemScreen {
  renewProblemSignal = createSignalFactory();
  renewStepsSignal = createSignalFactory();

  constructor() {
    this.header = html("header");
    this.gridContainer = html("div");
    this.groupContainer = html("div", { class: "group" });
    this.panelHeading = html("div");
    this.panelBody = html("div", {
      class: "panel-body",
      tabindex: 0,
      role: "region",
      "aria-label": "Selected answer",
    });
    this.rawTextButton = createButton("Raw text", () => this.toggleRawText(), { "aria-pressed": "false" });
    const controls = html(
      "div",
      { class: "controls" },
      createButton("←", () => this.moveSelection("ArrowLeft"), { "aria-label": "Previous answer" }),
      createButton("→", () => this.moveSelection("ArrowRight"), { "aria-label": "Next answer" }),
      this.rawTextButton,
      createButton("Close", () => this.closePanel(), { class: "button close" }),
    );
    const onkeydown = (event) => event.key === "Escape" && this.closePanel();
    this.panel = html(
      "aside",
      { class: "answer-panel", onkeydown },
      html("header", {}, controls, this.panelHeading),
      this.panelBody,
    );
    // On a narrow screen, the browser would leave a focused element behind the panel.
    const onfocusin = ({ target }) => target.matches(":focus-visible") && this.scrollToElement(target);
    this.mainColumn = html(
      "div",
      { class: "main-column", onkeydown, onfocusin },
      this.header,
      this.gridContainer,
      this.groupContainer,
    );
  }

  // Show the problem that `params` names. If they name no experiment, prefer one with a stuck trajectory.
  async openProblem(params) {
    const signal = this.renewProblemSignal();
    const key = pickFields(params, ["benchmark", "problem"]);
    if (key.benchmark === undefined || key.problem === undefined)
      throw new Error("The link needs both the parameters benchmark and problem.");
    const problem = await dataSource.loadDocument("problem", key, signal);
    if (signal.aborted) return;
    if (!problem) {
      const message = `This page does not include the trajectories of ${key.benchmark}/${key.problem}.`;
      return setChildren(getById("problem"), html("h1", {}, message), createSampleNotice());
    }
    if (!this.mainColumn.isConnected) setChildren(getById("problem"), this.mainColumn, this.panel);
    this.searchText = params.find;
    this.setProblem(problem);
    this.drawHeader();
    const matchingGroups = this.groups.filter((group) => matchesExperiment(group, params));
    const candidates = matchingGroups.length ? matchingGroups : this.groups;
    const findSwitch = ({ answers }) => params.show === "switch" && answers.find(isEscapeAfterSwitch);
    const group =
      candidates.find(findSwitch) ??
      (params.show === "fork" ? findPreferredArm(candidates) : undefined) ??
      candidates.find(({ trajectories }) => trajectories.some(isStuck)) ??
      candidates.find(({ answers }) => answers.length) ??
      candidates[0];
    const [linkedPosition, notice] = resolveLinkedPosition(params, matchingGroups);
    extendLinkNotice(notice);
    const position = linkedPosition ?? findSwitch(group);
    const hasPosition = Boolean(position);
    this.experimentFilter = pickFields(params, METHOD_AND_MODEL_FIELDS);
    this.showGroup(group, position, params.fork);
    this.panel.classList.toggle("open", hasPosition);
    return () => hasPosition && this.scrollToSelection();
  }

  // Reload the problem of a run in progress, keeping the selected answer and the panel's scroll position.
  async refreshProblem() {
    const previous = this.problem;
    const key = { benchmark: previous.benchmark, problem: previous.id };
    const problem = await dataSource.loadDocument("problem", key);
    if (previous !== this.problem || JSON.stringify(problem) === this.problemJson) return;
    this.setProblem(problem);
    const title = formatExperimentTitle(this.group);
    const group = this.groups.find((candidate) => formatExperimentTitle(candidate) === title);
    if (!group || !this.answer) return this.showGroup(group ?? this.groups[0], group && this.position);
    this.drawGroup(group, this.position, this.view.origin);
    this.highlightAnswer(this.position);
  }

  setProblem(problem) {
    this.problemJson = IS_SERVED && JSON.stringify(problem);
    // `linkGroup` modifies the document, and `embeddedSource` caches it.
    this.problem = IS_SERVED ? problem : structuredClone(problem);
    this.groups = linkGroups(this.problem.groups);
    const selectGroup = (group) => {
      this.experimentFilter = pickFields(group, METHOD_AND_MODEL_FIELDS);
      this.showGroup(group);
      replaceUrl("problem", pickFields({ ...group, problem: problem.id }, GROUP_FIELDS));
    };
    setChildren(this.gridContainer, createGrid(this.groups, selectGroup));
  }

  drawHeader() {
    const { problem } = this;
    const searchUrl = buildScreenUrl("search", { benchmark: problem.benchmark, problem: problem.id });
    const hasProblemTable = EMBEDDED_DOCUMENTS.size === 0 || dataSource.hasDocument("problems");
    const createArrowButton = (text, offset, label) =>
      createButton(text, () => this.openAdjacentProblem(offset).catch(showError), {
        "aria-label": label,
        "data-key": label,
      });
    const renderMessage = ([role, textIndex]) => [html("small", {}, role), createTextBlock(problem, textIndex)];
    setChildren(
      this.header,
      html(
        "div",
        { class: "title" },
        html("h1", {}, problem.id, html("small", {}, problem.benchmark)),
        html("a", { href: searchUrl }, "Search this problem"),
        hasProblemTable && [
          html("a", { href: buildScreenUrl("problems", problemListState.params) }, "All problems"),
          createArrowButton("←", -1, "Previous problem"),
          createArrowButton("→", 1, "Next problem"),
        ],
      ),
      problem.history.length > 0 &&
        createCollapsible("history", "Earlier messages", () => problem.history.map(renderMessage)),
      html(
        "div",
        { class: "question", tabindex: 0, role: "group", "aria-label": "Question" },
        createTextBlock(problem, problem.question),
      ),
      html("p", { class: "gold" }, this.renderGoldAnswer()),
    );
  }

  renderGoldAnswer() {
    const { problem } = this;
    if (problem.gold === null) return ["No ", createTerm("gold", "gold answer"), "."];
    const gold = (panelPreferences.showRawText ? getRawText : renderText)(problem, problem.gold);
    return [createTerm("gold", "Gold answer"), ": ", html("span", { class: "final" }, gold)];
  }

  // Open the problem `offset` rows away in the problem table as it was last drawn, in the same experiment.
  async openAdjacentProblem(offset) {
    const isCurrent = ({ benchmark, id }) => benchmark === this.problem.benchmark && id === this.problem.id;
    const problems = problemListState.problems?.some(isCurrent)
      ? problemListState.problems
      : selectProblems(problemTable ?? (await loadProblemTable()), {});
    const available = problems.filter(({ benchmark, id }) =>
      dataSource.hasDocument("problem", { benchmark, problem: id }),
    );
    const { benchmark, id } = available.at((available.findIndex(isCurrent) + offset) % available.length);
    location.hash = buildScreenUrl("problem", { ...this.experimentFilter, benchmark, problem: id });
  }

  // Draw `group` and load the answer at `position`, or else its view's default answer.
  showGroup(group, position, forkOrigin) {
    this.drawGroup(group, position, forkOrigin);
    this.loadAnswer(position || this.view.defaultAnswer);
  }

  // Draw the view of `group`. With `forkOrigin`, a source's answer at `position` is shown in that fork's view.
  drawGroup(group, position, forkOrigin) {
    this.group = group;
    const linkedArm = findForkArm(this.groups, forkOrigin);
    const isForked = ({ seed }) => linkedArm.trajectories.some((trajectory) => trajectory.seed === seed);
    if (linkedArm?.fork.sourceGroup === group && position && isForked(position)) group = linkedArm;
    for (const { button } of this.groups) {
      button.ariaPressed = button === group.button;
      button.tabIndex = button === group.button ? 0 : -1;
    }
    const selectAnswer = (answer) => this.selectAnswer(answer);
    const isFork = group.fork?.sourceGroup && group.trajectories.length > 0;
    if (isFork) this.view = createForkView(this.problem, this.groups, group, selectAnswer);
    else if (group.isTree && group.answers.length) this.view = new TreeView(this.problem, group, selectAnswer);
    else this.view = createStripView(this.problem, group, selectAnswer);
    const onkeydown = (event) => {
      if (event.altKey || event.metaKey || event.ctrlKey || !event.target.matches(".answer")) return;
      if (event.key === "Enter") {
        this.selectAnswer(this.answer ?? this.view.defaultAnswer);
        this.panelBody.focus({ preventScroll: true });
      } else if (this.moveSelection(event.key, event.repeat))
        this.view.getButton(this.answer).focus({ preventScroll: true });
      else if (!this.view.handleKey?.(event.key)) return;
      event.preventDefault();
    };
    // Browsers rate-limit URL changes, so while a key auto-repeats, the URL is updated only on its release.
    const onkeyup = (event) => event.key.startsWith("Arrow") && this.answer && this.saveSelectionToUrl();
    setChildren(
      this.groupContainer,
      html("h2", {}, this.view.title ?? formatExperimentTitle(group)),
      html("p", { class: "caption" }, describeGroup(group)),
      html("div", { onkeydown, onkeyup }, this.view.content),
      createBreakoutList(group, selectAnswer),
      createSwitchList(this.problem, group, selectAnswer),
      createAttractorList(this.problem, group, selectAnswer),
      createTransitionGraph(group, selectAnswer),
    );
  }

  // Select and return the answer that `key` moves to, or return undefined if there is none.
  moveSelection(key, isKeyRepeat = false) {
    const current = this.answer ?? this.view.defaultAnswer;
    const next = current && this.view.findAnswerForKey(current, key);
    if (next) this.selectAnswer(next, isKeyRepeat);
    return next;
  }

  selectAnswer(answer, isKeyRepeat = false) {
    this.searchText = null;
    showLinkNotice();
    this.group = answer.group; // The view of a fork has the answers of several groups.
    this.experimentFilter = pickFields(this.group, METHOD_AND_MODEL_FIELDS);
    this.loadAnswer(answer);
    this.panel.classList.add("open");
    this.scrollToSelection();
    if (!isKeyRepeat) this.saveSelectionToUrl();
  }

  buildAnswerParams(position) {
    return { ...pickFields(this.group, EXPERIMENT_FIELDS), problem: this.problem.id, ...pickFields(position, POSITION_FIELDS) };
  }

  saveSelectionToUrl() {
    const fork = this.group.fork ? null : this.view.origin;
    replaceUrl("problem", { ...this.buildAnswerParams(this.position), fork });
  }

  scrollToSelection() {
    if (this.answer) this.scrollToElement(this.view.getButton(this.answer));
  }

  // Scroll `element` into view. On a narrow screen, the open panel covers the lower part of the viewport.
  scrollToElement(element) {
    const box = element.getBoundingClientRect();
    const isPanelOverlay = getComputedStyle(this.panel).position === "fixed" && this.panel.matches(".open");
    const visibleBottom = isPanelOverlay ? this.panel.getBoundingClientRect().top : innerHeight;
    const visibleTop = Math.max(0, document.querySelector("nav").getBoundingClientRect().bottom) + 24;
    scrollBy(0, box.top < visibleTop ? box.top - visibleTop : Math.max(0, box.bottom + 24 - visibleBottom));
  }

  closePanel() {
    this.panel.classList.remove("open");
    if (this.answer) this.view.getButton(this.answer).focus();
  }

  // Make `position` the selection, and highlight its box, its parents and its cluster's outgoing edges.
  // `this.answer` is undefined if the group has no answer at `position` yet.
  highlightAnswer(position) {
    const { group } = this;
    this.position = position && pickFields(position, POSITION_FIELDS);
    this.answer = position && group.answersByPosition.get(buildPositionKey(position));
    this.view.markSelection(this.answer);
    for (const edge of this.groupContainer.querySelectorAll("[data-source]"))
      edge.classList.toggle("outgoing", edge.dataset.source === String(this.answer?.cluster));
    setChildren(this.panelHeading, position && createPanelHeading(this.problem, group, position));
  }

  // Highlight the answer at `position` and load its text into the panel.
  async loadAnswer(position) {
    const signal = this.renewStepsSignal();
    this.highlightAnswer(position);
    if (!position) return setChildren(this.panelBody);
    this.panelBody.ariaBusy = true;
    try {
      const stepsDocument = await dataSource.loadDocument("steps", this.buildAnswerParams(position), signal);
      if (signal.aborted) return;
      // Going to a parent adds a history entry, so that the browser's back button returns to this answer.
      const selectAnswer = (answer) => {
        this.saveSelectionToUrl();
        history.pushState(history.state, "");
        this.selectAnswer(answer);
      };
      setChildren(
        this.panelBody,
        createPanelBody(this.problem, this.group, position, stepsDocument, this.searchText, selectAnswer),
      );
    } catch (error) {
      if (signal.aborted) return;
      setChildren(this.panelBody, html("p", { class: "notice" }, error.message));
    }
    this.panelBody.ariaBusy = null;
    this.panelBody.scrollTop = 0;
    const firstMatch = this.panelBody.querySelector("mark");
    if (firstMatch) scrollPanelTo(firstMatch, 120);
  }

  toggleRawText() {
    // A search hit is shown raw regardless of the preference, so the first click after a search renders it.
    const isRaw = panelPreferences.showRawText || this.panelBody.querySelector("mark");
    panelPreferences.showRawText = !isRaw;
    this.rawTextButton.ariaPressed = panelPreferences.showRawText;
    this.searchText = null;
    this.drawHeader();
    this.loadAnswer(this.position);
  }
}

const problemScreen = new ProblemScreen();
