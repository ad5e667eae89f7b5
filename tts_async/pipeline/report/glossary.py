"""The terms that the page defines in place. Clicking a term shows its definition."""

import re

from markupsafe import Markup, escape

# Each term's pattern and definition, by name. A pattern must have no capturing group.
_TERMS = {
    "trajectory": (
        r"trajector(?:y|ies)",
        "The sequence of answers that one method and model produce for one problem with one seed.",
    ),
    "seed": (r"seeds?", "One repetition of an experiment on a problem, with its own random draws."),
    "state": (
        r"states?",
        "One step of a trajectory, numbered from 1. It contains one answer or a population of answers.",
    ),
    "attempt": (r"attempts?", "One answer of a trajectory, whether correct or incorrect."),
    "experiment": (r"experiments?", "One method with one model or mix, on one benchmark."),
    "group": (r"groups?", "All the trajectories of one experiment on one problem."),
    "mix": (r"mix(?:es)?", "Several models that share a trajectory. One of them is drawn for each call."),
    "primary model": (
        r"primary models?",
        "The first model of a mix. The mix is compared with this model running alone.",
    ),
    "sequential": (r"sequential(?: scaling)?", "Each answer is generated from earlier answers."),
    "independent samples": (
        r"(?:independent|parallel) sampl(?:es|ing)",
        "Answers generated from the question alone, without seeing each other. They show the chance level.",
    ),
    "final answer": (
        r"final answers?",
        "The result that the grader extracts from a reply, such as a boxed number.",
    ),
    "gold": (r"gold answers?", "The correct answer to a problem. The models that solve it never see it."),
    "cluster": (r"clusters?", "A set of similar answers to one problem, within one experiment."),
    "attractor": (r"attractors?", "A set of similar answers that trajectories enter and then rarely leave."),
    "hit rate": (
        r"(?:excess )?hit rates?",
        "The share of trajectories that are in an attractor by state 4. The excess hit rate is this share "
        "minus that of independent samples.",
    ),
    "repeat": (
        r"repeat(?: metric)?(?! (?:their|its))",
        "How consistently the late answers of a trajectory give the same final answer: 0% if they vary as "
        "much as independent samples, and 100% if they never change.",
    ),
    "stalled": (
        r"stall(?:ed)?",
        "The trajectory's final answer, or a population's most common one, did not change from state 4 on.",
    ),
    "stuck": (
        r"stuck",
        "The trajectory's last three states have the same final answer, and it is incorrect.",
    ),
    "memory": (
        r"memory",
        "How much more often an answer repeats its trajectory's previous state than the answers of other "
        "seeds do: 0% if answers ignore the earlier ones, and 100% if they never change.",
    ),
    "solved": (r"solved", "At least one answer of the trajectory was correct, even if a later one was not."),
    "ended correct": (
        r"ended correct",
        "The trajectory's last output was correct. If it has several answers, at least half were correct; "
        "the summary's chart counts their correct fraction instead.",
    ),
    "breakout": (
        r"breakouts?",
        "An answer that left an attractor, and whose model wrote none of its parents in that attractor.",
    ),
    "fork": (
        r"forks?(?! (?:state|point))",
        "Stored trajectories, continued from one state under several settings. Each setting is an arm.",
    ),
    "control": (
        r"controls?",
        "What a result is compared with. For a fork, the original setting continued from the same state.",
    ),
    "recovery": (
        r"recovery",
        "A forked trajectory recovers if it is incorrect at the fork and correct at its last state. "
        "With scores, it recovers if it sets a new best score.",
    ),
    "plateau": (
        r"plateaus?",
        "In a plot, a stretch in which the best score gains at most 0.01%, for at least three attempts and a "
        "quarter of the trajectory.",
    ),
    "model switch": (r"model switch(?:es)?", "An answer whose model wrote none of its parents."),
    "coverage": (r"coverage", "The share of trajectories that contain at least one correct answer."),
    "accuracy": (r"accuracy", "The share of trajectories whose last output is correct."),
    "retention": (
        r"retention",
        "The probability that an answer is correct, given that the previous state contains a correct answer.",
    ),
    "within noise": (
        r"within noise",
        "The difference could be chance with this number of problems. A real difference may still exist.",
    ),
    "points": (r"points(?! of)", "Percentage points: a change from 40% to 45% is 5 points."),
    "interval": (
        r"(?:95% )?intervals?",
        "The range of values that are consistent with the data, given the variation between problems.",
    ),
}
DEFINITIONS = {name: definition for name, (_, definition) in _TERMS.items()}
# It has one capturing group per term, in the order of `_TERMS`.
_TERM_PATTERN = re.compile(
    rf"\b(?:{'|'.join(f'({pattern})' for pattern, _ in _TERMS.values())})\b", re.IGNORECASE
)
# A <span> is used because a <button> would not wrap with the surrounding text.
_TERM_MARKUP = Markup('<span class="term" role="button" tabindex="0" title="{}">{}</span>')


def annotate_terms(text: str, preceding_text: str = "") -> Markup:
    """Return `text` as HTML in which the first use of each term is a button that shows its definition.

    Terms that occur in `preceding_text` are not annotated again.
    """
    seen_names = set(map(_get_term_name, _TERM_PATTERN.finditer(preceding_text)))
    html, offset = Markup(), 0
    for match in _TERM_PATTERN.finditer(text):
        if (name := _get_term_name(match)) not in seen_names:
            seen_names.add(name)
            html += text[offset : match.start()] + _TERM_MARKUP.format(DEFINITIONS[name], match[0])
            offset = match.end()
    return html + escape(text[offset:])


def _get_term_name(match: re.Match[str]) -> str:
    """Return the name of the term whose group of `_TERM_PATTERN` matched. Groups are numbered from 1."""
    return list(_TERMS)[(match.lastindex or 0) - 1]
