// Loads the JSON documents that the page shows, from the viewer's server or from the page itself.
// `serverSource` and `embeddedSource` have the same methods and return the same documents.

const IS_SERVED = "version" in document.body.dataset;
const SEARCH_PAGE_SIZE = 40;
// The number of characters shown on each side of a search hit.
const SEARCH_CONTEXT_LENGTH = 110;

async function fetchFromApi(kind, params, signal) {
  const response = await fetch(`api/${kind}?${buildQuery(params)}`, { signal }).catch((error) => {
    throw signal?.aborted ? error : new Error("Cannot connect to the viewer. Is tts-async view still running?");
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

const serverSource = {
  hasDocument: () => true,

  async loadDocument(kind, params = {}, signal = undefined) {
    return (await fetchFromApi(kind, params, signal)).json();
  },

  // Return the `problems`, as [benchmark, id], whose question is longer than its preview and contains `text`.
  async findLongQuestions(text, signal) {
    return { problems: await this.loadDocument("questions", { text }, signal) };
  },

  // Yield batches of hits, starting after `cursor`. The response has one JSON batch per line.
  async *searchReplies(params, cursor, signal) {
    const { body } = await fetchFromApi("search", { ...params, ...cursor }, signal);
    const reader = body.pipeThrough(new TextDecoderStream()).getReader();
    let partialLine = "";
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      const lines = (partialLine + chunk.value).split("\n");
      partialLine = lines.pop();
      yield* lines.map((line) => JSON.parse(line));
    }
  },
};

// The <script> elements that `explorer/packing.py` filled, by document key.
const EMBEDDED_DOCUMENTS = new Map(
  [...document.querySelectorAll("script[data-name]")].map((element) => [
    JSON.stringify(JSON.parse(element.dataset.name)),
    element,
  ]),
);
const KEY_FIELDS = { problems: [], questions: [], problem: ["benchmark", "problem"], steps: GROUP_FIELDS };
const buildDocumentKey = (kind, params) =>
  JSON.stringify([kind, ...KEY_FIELDS[kind].map((name) => params[name])]);

// Return a promise of the document that `element` contains as base64-encoded, gzipped JSON.
function unpackDocument(element) {
  const binary = atob(element.textContent);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// Yield [[seed, step, slot], reply] for every call, and for every answer that is not a call's reply.
function* iterReplies(stepsDocument) {
  for (const [positionKey, { answer, calls }] of Object.entries(stepsDocument.steps)) {
    const replies = answer && !calls.some((call) => call.is_answer) ? [...calls, answer] : calls;
    for (const reply of replies) yield [positionKey.split(" ").map(Number), reply];
  }
}

// Return the first match of `pattern` in `text` as [text before, match, text after].
function extractMatchContext(pattern, text) {
  const { 0: match, index: start } = pattern.exec(text);
  const end = start + match.length;
  return [
    text.slice(Math.max(0, start - SEARCH_CONTEXT_LENGTH), start),
    match,
    text.slice(end, end + SEARCH_CONTEXT_LENGTH),
  ];
}

const embeddedSource = {
  // The most recently unpacked document of each kind.
  cache: {},

  hasDocument: (kind, params) => EMBEDDED_DOCUMENTS.has(buildDocumentKey(kind, params)),

  // Return the document, or null if the page does not include it.
  async loadDocument(kind, params = {}) {
    const element = EMBEDDED_DOCUMENTS.get(buildDocumentKey(kind, params));
    if (this.cache[kind]?.element !== element)
      this.cache[kind] = element && { element, document: unpackDocument(element) };
    return this.cache[kind]?.document ?? null;
  },

  // If `maxLength` is set, only that many characters of each question were searched.
  async findLongQuestions(text) {
    const { questions, max_length: maxLength } = await this.loadDocument("questions");
    const pattern = buildSearchPattern(text);
    const matches = questions.filter(([, , question]) => pattern.test(question));
    return { problems: matches.map(([benchmark, id]) => [benchmark, id]), maxLength };
  },

  // Yield one batch of hits per group, skipping the first `cursor.hits` hits.
  async *searchReplies(params, cursor, signal) {
    const pattern = buildSearchPattern(params.text);
    const skipCount = cursor.hits ?? 0;
    let hitCount = 0;
    for (const [key, element] of EMBEDDED_DOCUMENTS) {
      const [kind, ...keyValues] = JSON.parse(key);
      const group = Object.fromEntries(GROUP_FIELDS.map((name, index) => [name, keyValues[index]]));
      if (kind !== "steps" || GROUP_FIELDS.some((name) => (params[name] ?? group[name]) !== group[name]))
        continue;
      const stepsDocument = await unpackDocument(element);
      signal.throwIfAborted();
      const hits = [];
      for (const [[seed, step, slot], reply] of iterReplies(stepsDocument)) {
        const columns = params.thinking && reply.thinking !== null ? ["text", "thinking"] : ["text"];
        const column = columns.find((name) => pattern.test(getRawText(stepsDocument, reply[name])));
        if (!column || ++hitCount <= skipCount) continue;
        const around = extractMatchContext(pattern, getRawText(stepsDocument, reply[column]));
        hits.push({ ...group, seed, step, slot, ...pickFields(reply, ["role", "drawn"]), in: column, around });
        if (hitCount === skipCount + SEARCH_PAGE_SIZE) return yield { hits, after: { hits: hitCount } };
      }
      yield { hits, after: { hits: Math.max(hitCount, skipCount) } };
    }
    yield { hits: [], done: true };
  },
};

const dataSource = IS_SERVED ? serverSource : embeddedSource;

// Return a function that aborts the signal it returned last time and returns a new one.
function createSignalFactory() {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return controller.signal;
  };
}

// Return the note that says which part of the run report.html includes. It is empty if nothing is omitted.
const createSampleNotice = () => getById("sample-notice")?.content.cloneNode(true);
