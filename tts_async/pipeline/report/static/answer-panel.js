// The contents of the answer panel: an answer's parents, each call with its prompt and thinking, and its text.

// Settings that persist when another answer is selected.
const panelPreferences = { showRawText: false, openSections: new Set() };

// The titles of built-in prompts whose names do not explain them.
const ROLE_TITLES = { cache_summary: "summary of the earlier answers", cache_answer: "from the summary" };

// Return a <details> element that calls `createContent` when it is first opened. `key` identifies the section,
// so that it stays open for the next answer.
function createCollapsible(key, summary, createContent, open = panelPreferences.openSections.has(key)) {
  const summaryElement = html("summary", { "data-key": key }, summary);
  const details = html("details", { open }, summaryElement);
  const populateOnce = () => {
    if (details.open && details.children.length === 1) populateNode(details, {}, [createContent()]);
  };
  summaryElement.addEventListener("click", () => {
    if (details.open) panelPreferences.openSections.delete(key);
    else panelPreferences.openSections.add(key);
  });
  details.addEventListener("toggle", populateOnce);
  populateOnce();
  return details;
}

// Return text number `index` of `textTable`. A text that contains `searchText` is shown raw, so that the
// matches can be highlighted.
function createTextBlock(textTable, index, searchText) {
  const text = getRawText(textTable, index);
  if (!text.trim()) return createNote("The text is empty.");
  return panelPreferences.showRawText || (searchText && buildSearchPattern(searchText).test(text))
    ? html("pre", { class: "raw" }, highlightMatches(text, searchText))
    : html("div", { class: "text" }, renderText(textTable, index));
}

function createPromptBlock(stepsDocument, call) {
  if (!call.prompt) return createNote("The prompt of this call is not stored.");
  // A part is either literal text or a reference to an earlier reply. See `explorer/steps.py`.
  const renderPart = (part) => {
    if (typeof part === "string") return part;
    const [index, leadingLength, trailingLength] = part;
    const text = getRawText(stepsDocument, index);
    return html("span", { class: "quote" }, text.slice(leadingLength, text.length - trailingLength));
  };
  return [
    call.prompt.map(([role, parts]) => [
      html("small", {}, role),
      html("pre", { class: "raw" }, parts.map(renderPart)),
    ]),
    call.settings && createNote(`Settings for this call: ${call.settings}`),
    call.prompt.some(([, parts]) => parts.some(Array.isArray)) &&
      createNote("This is the exact prompt. Text quoted from earlier replies is shaded."),
  ];
}

function createReplySection(stepsDocument, { reply, title, key }, searchText) {
  const details = [
    reply.output_tokens != null && formatCount(reply.output_tokens, "token"),
    reply.cost > 0 && formatUsd(reply.cost),
    reply.latency >= 0.5 && formatDuration(reply.latency),
    reply.truncated && html("strong", {}, "truncated at the token limit"),
  ];
  const hasThinking = reply.thinking !== null;
  const matchesThinking =
    searchText && hasThinking && buildSearchPattern(searchText).test(getRawText(stepsDocument, reply.thinking));
  return html(
    "section",
    { class: "reply", tabindex: -1 },
    html("h3", {}, title, html("small", {}, joinChildren(details, " · "))),
    "prompt" in reply &&
      createCollapsible(`prompt ${key}`, "Prompt", () => createPromptBlock(stepsDocument, reply)),
    hasThinking &&
      createCollapsible(
        `thinking ${key}`,
        "Thinking",
        () => createTextBlock(stepsDocument, reply.thinking, searchText),
        matchesThinking || undefined,
      ),
    (!reply.tool_calls || getRawText(stepsDocument, reply.text).trim()) &&
      createTextBlock(stepsDocument, reply.text, searchText),
    reply.tool_calls?.map((toolCall) => createToolCallBlock(stepsDocument, toolCall)),
  );
}

function createParentsSection(problem, answer, stepsDocument, selectAnswer) {
  if (!answer?.parentAnswers.length) return null;
  const createItem = (parent, index) => {
    const step = stepsDocument.steps[buildPositionKey(parent)];
    const textIndex = step?.answer?.text ?? step?.fork_parent_text;
    const position = capitalizeText(formatState(parent));
    const summary = [position, parent.drawn && ` by ${parent.drawn}`, ": ", renderOutcome(problem, parent)];
    const link = createLinkButton("Go to this answer", () => selectAnswer(parent));
    return createCollapsible(`parent ${index}`, summary, () => [
      textIndex != null && createTextBlock(stepsDocument, textIndex),
      html("p", {}, link),
    ]);
  };
  return html("section", {}, html("h3", {}, "Parent answers"), answer.parentAnswers.map(createItem));
}

// Return the final answer, the grade and the score of `answer`.
function renderOutcome(problem, answer) {
  const grade = html("span", { class: `grade ${getAnswerClass(answer)}` }, describeGrade(answer));
  const isGraded = answer.outcome && answer.outcome !== "pending";
  const final = answer.final !== null ? [renderFinalAnswer(problem, answer), " "] : isGraded && "no final answer ";
  return joinChildren([!hasOnlyScore(answer) && [final, grade], describeScore(answer)], " · ");
}

// Return the panel's body for the answer at `position`. `stepsDocument` is null if the page has no replies
// for `group`.
function createPanelBody(problem, group, position, stepsDocument, searchText, selectAnswer) {
  if (!stepsDocument)
    return createNote(
      "This page does not include the replies to this problem. Run ",
      html("code", {}, "tts-async view DIR"),
      " to read them.",
    );
  const answer = group.answersByPosition.get(buildPositionKey(position));
  const step = stepsDocument.steps[buildPositionKey(position)] ?? { calls: [], once_results: [] };
  const appendModel = (title, model) => (model ? `${title} by ${model}` : title);
  const entries = step.calls.map((call, index) => {
    const role = Object.hasOwn(ROLE_TITLES, call.role)
      ? ROLE_TITLES[call.role]
      : (call.role || "call").replaceAll("_", " ");
    const title = call.is_answer && role !== "answer" ? `Answer (${role})` : capitalizeText(role);
    return { reply: call, title: appendModel(call.tool_calls ? "Tool use" : title, call.drawn), key: index };
  });
  if (step.answer && !step.calls.some((call) => call.is_answer))
    entries.push({ reply: step.answer, title: appendModel("Answer", answer?.drawn), key: "answer" });
  const sections = entries.map((entry) => createReplySection(stepsDocument, entry, searchText));
  const createSectionLink = ({ title }, index) =>
    createLinkButton(title, () => {
      sections[index].focus({ preventScroll: true });
      scrollPanelTo(sections[index]);
    });
  const createRawSection = (title, text) =>
    createCollapsible(title, title, () => html("pre", { class: "raw" }, text));
  const failures = group.failures.filter((failure) => buildPositionKey(failure) === buildPositionKey(position));
  return [
    failures.map((failure) => html("div", { class: "notice" }, describeFailure(failure), html("pre", {}, failure.message))),
    entries.length > 1 && html("p", { class: "call-links" }, joinChildren(entries.map(createSectionLink), " → ")),
    createParentsSection(problem, answer, stepsDocument, selectAnswer),
    createProgramSection(answer, step.answer),
    sections,
    step.once_results.map(({ name, result }) => createRawSection(`Result of ${name}`, result)),
    step.answer?.notes && createRawSection("The method's notes", step.answer.notes),
    step.answer?.id && createNote(`Imported with the id ${step.answer.id}`),
    step.answer?.score != null && createNote(`The method's score: ${step.answer.score}`),
    !step.answer && !failures.length && createNote("The run has no answer at this position yet."),
  ];
}

function createPanelHeading(problem, group, position) {
  const answer = group.answersByPosition.get(buildPositionKey(position));
  if (!answer) return html("h2", {}, formatPosition(position, group.isPopulation));
  const details = [
    renderOutcome(problem, answer),
    answer.cluster != null && [createTerm("cluster"), " ", createClusterChip(answer.cluster)],
    describeAttractorMembership(answer),
  ];
  return [
    html("h2", {}, formatAnswerPosition(answer)),
    html("p", {}, joinChildren(details, " · ")),
    answer.is_breakout && html("p", {}, "↑ ", describeBreakout(answer)),
  ];
}

// Scroll the panel, but not the page, until `node` is `topOffset` pixels below its top.
function scrollPanelTo(node, topOffset = 8) {
  const body = node.closest(".panel-body");
  body.scrollTop += node.getBoundingClientRect().top - body.getBoundingClientRect().top - topOffset;
}
