// The parts of the answer panel for code and tool use: diffs, test results and tool calls. All are shown as text.

const DIFF_LINE_CLASSES = { "+": "added", "-": "removed", "@": "hunk" };

// Return a collapsible `diff` from the program of the parent that `parentName` names.
function createDiffSection(diff, parentName, key) {
  if (!diff) return createNote(`The program is the same as in ${parentName}.`);
  const lines = diff.split("\n");
  const countLines = (prefix) => formatNumber(lines.filter((line) => line[0] === prefix).length);
  const summary = `Changes from ${parentName}: +${countLines("+")} −${countLines("-")} lines`;
  return createCollapsible(key, summary, () =>
    html(
      "pre",
      { class: "diff" },
      lines.map((line) => html("span", { class: DIFF_LINE_CLASSES[line[0]] }, `${line}\n`)),
    ),
  );
}

// Return the grader's feedback on `answer` and its diffs, or null if its entry `storedAnswer` has neither.
function createProgramSection(answer, storedAnswer) {
  const { feedback, diffs = [] } = storedAnswer ?? {};
  if (!feedback && !diffs.length) return null;
  const formatParent = (slot) => {
    const parent = answer?.parentAnswers.find((candidate) => candidate.slot === slot);
    return parent ? formatState(parent) : "its parent";
  };
  return html(
    "section",
    { class: "program" },
    feedback && [
      html("h3", {}, "Grader feedback"),
      html("pre", { class: "output", tabindex: 0, role: "group", "aria-label": "Grader feedback" }, feedback),
    ],
    diffs.map(([slot, diff], index) => createDiffSection(diff, formatParent(slot), `diff ${index}`)),
  );
}

function createToolCallBlock(stepsDocument, { name, arguments: callArguments, result }) {
  const renderArgument = ([argumentName, textIndex]) => [
    html("small", {}, argumentName || "arguments"),
    stepsDocument.texts[textIndex][1] === null
      ? html("pre", { class: "output" }, getRawText(stepsDocument, textIndex))
      : createTextBlock(stepsDocument, textIndex),
  ];
  return html(
    "div",
    { class: "tool-call" },
    html("h4", {}, "Call to ", html("code", {}, name)),
    callArguments.map(renderArgument),
    result === null
      ? createNote("No result was sent back to the model.")
      : [
          html("small", {}, "result"),
          html("pre", { class: "output", tabindex: 0, role: "group", "aria-label": "Result" }, result || " "),
        ],
  );
}
