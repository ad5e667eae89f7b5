import json
from random import Random

import numpy as np
import pytest

from tts_async.config import resources
from tts_async.config.prompts import load_prompts
from tts_async.config.simulator import ModelBehaviour
from tts_async.simulator import planted, text_generation
from tts_async.simulator.approaches import APPROACHES
from tts_async.simulator.embedder import embed_text
from tts_async.simulator.model import SimulatedModel
from tts_async.simulator.questions import parse_question

PROMPTS = load_prompts()
QUESTION = "What is the remainder when 7^123 is divided by 1009?"
MODEL = SimulatedModel("a", ModelBehaviour())


def ask_model(model, prompt, seed=0, question=QUESTION, **values):
    text = PROMPTS.render(prompt, question=question, answer_format=PROMPTS.render("format_boxed"), **values)
    return model.generate_reply(text, seed, 1.0)


def refine_answer(model, answer, seed):
    critique = ask_model(model, "critique", seed, answer=answer)
    return ask_model(model, "revise", seed, answer=answer, critique=critique)


def answer_from_notes(model, answer, seed):
    previous_summary = text_generation.generate_description(
        APPROACHES[seed % len(APPROACHES)], 1, 0, Random(0)
    )
    return ask_model(
        model,
        "cache_answer",
        seed,
        summary=ask_model(model, "cache_summary", seed, summary=previous_summary, answer=answer),
    )


def debate_answer(model, answer, seed):
    return model.generate_reply(
        f"{QUESTION}\n\nOthers said:\n{answer}\n\nReview it; give an updated answer.", seed, 1.0
    )


def get_attractors(model):
    return planted.get_attractors(model.name, model.behaviour, parse_question(QUESTION))


def is_in_attractor(model, answer):
    return text_generation.find_approaches(answer)[0] in get_attractors(model)


def make_solution(approach):
    return text_generation.generate_solution(approach, r"So the answer is $\boxed{1}$.", 0, Random(0))


def test_reply_depends_on_model_prompt_seed_and_temperature():
    assert MODEL.generate_reply(QUESTION, 1, 1.0) == SimulatedModel("a", ModelBehaviour()).generate_reply(
        QUESTION, 1, 1
    )
    assert len({MODEL.generate_reply(QUESTION, seed, 1.0) for seed in range(20)}) == 20
    assert MODEL.generate_reply(QUESTION, 1, 1.0) != SimulatedModel("b", ModelBehaviour()).generate_reply(
        QUESTION, 1, 1.0
    )


@pytest.mark.parametrize(("greedy", "temperature"), [(False, 0.0), (True, 1.0)])
def test_greedy_decoding_ignores_seed(greedy, temperature):
    model = SimulatedModel("a", ModelBehaviour(greedy=greedy))
    assert len({model.generate_reply(QUESTION, seed, temperature) for seed in range(20)}) == 1


@pytest.mark.parametrize("step", [refine_answer, answer_from_notes, debate_answer])
def test_chains_are_captured_at_planted_rate(step):
    hit_count = 0
    for chain in range(1000):
        answer = ask_model(MODEL, "answer", chain)
        for state in (2, 3, 4):
            answer = step(MODEL, answer, 10 * chain + state)
        hit_count += is_in_attractor(MODEL, answer)
    assert hit_count / 1000 == pytest.approx(MODEL.behaviour.hit_by_4, abs=0.045)


def test_populations_are_captured_at_computed_rate():
    model, rng = SimulatedModel("a", ModelBehaviour(attractors=1, hit_by_4=0.2)), Random(0)
    hit_count = 0
    for _ in range(250):
        state = [ask_model(model, "answer", rng.getrandbits(31)) for _ in range(12)]
        for _ in range(3):
            candidate_lists = ["\n\n".join(rng.sample(state, 3)) for _ in range(12)]
            state = [
                ask_model(model, "aggregate", rng.getrandbits(31), candidates=candidates)
                for candidates in candidate_lists
            ]
        hit_count += sum(is_in_attractor(model, answer) for answer in state) >= 6
    assert hit_count / 250 == pytest.approx(planted.population_hit_by_4(model.behaviour, 12, 3), abs=0.09)


def test_attractor_is_specific_to_model():
    other = SimulatedModel("b", ModelBehaviour())
    approach = min(set(get_attractors(MODEL)) - set(get_attractors(other)))
    repeat_counts = {
        model.name: sum(
            approach.name in refine_answer(model, make_solution(approach), seed) for seed in range(100)
        )
        for model in (MODEL, other)
    }
    assert repeat_counts["a"] == 100
    assert repeat_counts["b"] < 15


def test_memoryless_model_repeats_only_by_chance():
    model = SimulatedModel("a", ModelBehaviour(attractors=0))
    first_answers = [ask_model(model, "answer", seed) for seed in range(1000)]
    repeat_count = sum(
        text_generation.find_approaches(refine_answer(model, first, seed))
        == text_generation.find_approaches(first)
        for seed, first in enumerate(first_answers)
    )
    assert repeat_count / 1000 == pytest.approx(1 / planted.REPERTOIRE_SIZE, abs=0.025)


def test_bundled_problems_are_solved_from_questions():
    expert, novice = (SimulatedModel("a", ModelBehaviour(accuracy=accuracy)) for accuracy in (1, 0))
    for line in (resources.JOBS_DIRECTORY / "problems/simulated.jsonl").read_text().splitlines():
        problem = json.loads(line)
        boxed_gold = f"\\boxed{{{problem['answer']}}}"
        assert boxed_gold in ask_model(expert, "answer", question=problem["question"])
        assert boxed_gold not in ask_model(novice, "answer", question=problem["question"])


def test_accuracy_matches_setting():
    correct_count = sum(
        f"{{{n + 1}}}" in MODEL.generate_reply(f"What is {n} + 1?", n, 1.0) for n in range(1, 1001)
    )
    assert correct_count / 1000 == pytest.approx(MODEL.behaviour.accuracy, abs=0.04)


@pytest.mark.parametrize(
    ("format_instruction", "marker"),
    [
        ("Give the output grids in an <answer></answer> block.", "<answer>[[["),
        ("Box it.", "\\boxed{"),
        ("Put it between <answer> and </answer>.", "<answer>"),
        ("End with ### The final answer is: $\\boxed{<your answer>}$", "### The final answer is: $\\boxed{"),
    ],
)
def test_unknown_question_uses_requested_format(format_instruction, marker):
    question = f"Find all good functions.\n\n{format_instruction}"
    answer = ask_model(MODEL, "answer", question=question)
    assert marker in answer
    assert marker not in ask_model(MODEL, "critique", question=question, answer=answer)


def test_correct_approach_is_never_rated_impossible():
    def sample_ratings(accuracy):
        model = SimulatedModel("a", ModelBehaviour(accuracy=accuracy))
        thought = ask_model(model, "propose", thought="")
        return {ask_model(model, "value", seed, thought=thought).splitlines()[-1] for seed in range(40)}

    assert sample_ratings(1) == {"sure", "likely"}
    assert "impossible" in sample_ratings(0)


@pytest.mark.parametrize(
    ("prompt", "answer", "verdict"),
    [
        ("judge_answer", "0.5", "CORRECT"),
        ("judge_answer", "1/3", "INCORRECT"),
        ("judge_reply", "First $\\boxed{3}$.\n\nNo: $\\boxed{1/2}$.", "CORRECT"),
        ("judge_reply", "Not 1/2.\n\nVERDICT: CORRECT\n\n$\\boxed{3}$", "INCORRECT"),
    ],
)
def test_judge_compares_final_answer_with_reference(prompt, answer, verdict):
    assert ask_model(MODEL, prompt, gold="$1/2$", answer=answer, fence="F1").endswith(f"VERDICT: {verdict}")


def test_summaries_cluster_by_approach():
    summaries = [
        ask_model(MODEL, "summarize", seed, answer=make_solution(approach))
        for approach in APPROACHES
        for seed in range(4)
    ]
    vectors = np.array([embed_text(summary, 256) for summary in summaries])
    similarity = vectors @ vectors.T
    is_same_approach = np.kron(np.eye(len(APPROACHES)), np.ones((4, 4))) == 1
    assert np.diag(similarity) == pytest.approx(1)
    assert similarity[~is_same_approach].max() < similarity[is_same_approach].min() < 0.999
