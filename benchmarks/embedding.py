"""The embedding stage on the simulator, and the local embedders' speed and discrimination.

Real replies come from public data or from a run of real models, and are passed as arguments.
"""

import argparse
import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from zipfile import ZipFile

import numpy as np
import orjson
import polars as pl
from scipy.stats import t
from sklearn.metrics import roc_auc_score

from benchmarks.harness import print_table
from benchmarks.paper_sized import build_paper_sized_run
from tests.runs import open_test_session
from tts_async.graders.final_answer import extract_final_answer
from tts_async.graders.layout import normalize_layout
from tts_async.pipeline.embedding.local import HashedWords
from tts_async.pipeline.embedding.minilm import MiniLM
from tts_async.pipeline.embedding.stage import EmbedStage
from tts_async.store.run import Run

REPLIES = Path(__file__).parents[1] / "tests" / "cases" / "small_model_trajectories.jsonl"


async def time_embed_stage(name: str, directory: Path, **changes: object) -> list[object]:
    manifest = Run(directory).manifest
    manifest.job = manifest.job.model_copy(
        update={"analysis": manifest.job.analysis.model_copy(update=changes)}
    )
    manifest.save(directory)
    async with open_test_session(directory) as session:
        wall = time.perf_counter()
        cpu = time.process_time()
        calls = session.client.totals.sum_usage().call_count
        await EmbedStage().run(session)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        rows = session.run.open_table("embedded").read().height
        return [
            name,
            f"{rows:,}",
            f"{session.client.totals.sum_usage().call_count - calls:,}",
            f"{wall:.2f}",
            f"{cpu:.2f}",
        ]


async def measure_stage(scale: float) -> None:
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        run = build_paper_sized_run(directory, scale)
        rows = [await time_embed_stage("nothing to do (target: a few seconds)", directory)]
        rows.append(await time_embed_stage("a stability sample added", directory, stability_problems=1))
        rows.append(
            await time_embed_stage("another prefix: every text again", directory, embedding_prefix="query: ")
        )
        rows.append(await time_embed_stage("nothing to do, after that", directory))
        answers = run.open_table("answers").scan().select(pl.len()).collect().item()
    caption = f"Embedding {answers:,} synthetic answers through the simulator"
    print_table(caption, ["Case", "Rows", "Calls", "Seconds", "Client CPU seconds"], rows)


# One problem's replies, each with its final answer and its source: a model, a family of models or a chain.
Group = list[tuple[str, str, object]]


def extract_canonical(text: str) -> str:
    return normalize_layout(extract_final_answer(text, "stop") or "")


def load_small_model_groups() -> list[Group]:
    groups = defaultdict(list)
    for row in map(orjson.loads, REPLIES.read_bytes().splitlines()):
        groups[row["problem"], row["model"], row["method"]].append(
            (row["text"], extract_canonical(row["text"]), row["seed"])
        )
    return list(groups.values())


def load_mmlu_pro_groups(directory: Path) -> list[Group]:
    """Load odd questions from TIGER-AI-Lab/MMLU-Pro's eval_results zips. The even ones were for tuning."""
    groups, files = defaultdict(list), sorted(directory.glob("model_outputs_*.zip"))
    for file in files:
        with ZipFile(file) as archive:
            name = next(
                item for item in archive.namelist() if item.endswith(".json") and "MACOSX" not in item
            )
            for row in (row for row in orjson.loads(archive.read(name)) if isinstance(row, dict)):
                if (text := (row.get("generated_text") or row.get("model_outputs") or "").strip()) and row[
                    "pred"
                ]:
                    groups[row["question_id"]].append((text, row["pred"], file.name.split("_")[2][:3]))
    ids = sorted(item for item, group in groups.items() if len(group) == len(files))
    Random(0).shuffle(ids)
    return [groups[item] for item in ids if item % 2][:400]


def load_gsm8k_groups(file: Path) -> list[Group]:
    """Load example_model_solutions.jsonl of openai/grade-school-math."""
    rows = map(orjson.loads, file.read_bytes().splitlines()[:600])
    return [
        [(text := row[k]["solution"], extract_canonical(text), k) for k in row if k[0].isdigit()]
        for row in rows
    ]


def load_run_groups(directory: Path, method: str, model: str, source: str) -> list[Group]:
    answers = Run(directory).answers().filter(method=method, model=model).sort("key").collect()
    rows = answers.select("problem", "text", pl.col("canonical").fill_null(""), source)
    return [group.drop("problem").rows() for _, group in rows.group_by("problem", maintain_order=True)]


def iter_aucs(groups: list[Group], vectors: np.ndarray, measure: str) -> Iterator[float]:
    """Yield the AUC of cosine similarity for `measure`, for each group with both kinds of pair."""
    for group, members in zip(groups, np.split(vectors, np.cumsum(list(map(len, groups)))), strict=False):
        i, j = np.triu_indices(len(group), 1)
        _, finals, sources = map(np.array, zip(*group, strict=True))
        final, source = finals[i] == finals[j], sources[i] == sources[j]
        # The answer among pairs from different sources, and the style among pairs with one answer.
        is_match, is_compared = {
            "answer": (final, ~source),
            "style": (source, final),
            "chain": (source, i >= 0),
        }[measure]
        if len(set(is_match[is_compared])) == 2:
            yield roc_auc_score(
                is_match[is_compared], (members[i] * members[j]).sum(axis=1).round(6)[is_compared]
            )


def compare_local_embedders(datasets: dict[str, tuple[list[Group], list[str]]]) -> None:
    models, seconds, rows = (MiniLM(), HashedWords()), np.zeros(2), []
    for name, (groups, measures) in datasets.items():
        texts, vectors = [text for group in groups for text, _, _ in group], []
        for number, model in enumerate(models):
            started = time.thread_time()
            vectors.append(np.array(model(texts)))
            seconds[number] += time.thread_time() - started
        for measure in measures:
            minilm, words = (np.array(list(iter_aucs(groups, item, measure))) for item in vectors)
            differences = words - minilm
            margin = t.ppf(0.975, len(differences) - 1) * differences.std(ddof=1) / len(differences) ** 0.5
            means = f"{minilm.mean():.2f}", f"{words.mean():.2f}", f"{differences.mean():+.3f} ± {margin:.3f}"
            rows.append([name, measure, len(differences), *means])
    rates = (
        sum(len(text) for groups, _ in datasets.values() for group in groups for text, _, _ in group)
        / seconds
    )
    print_table(
        f"AUC of the text vector. Characters per CPU second: MiniLM {rates[0]:,.0f}, words {rates[1]:,.0f}.",
        ["Replies", "Same", "Problems", "MiniLM", "Words", "Difference, 95%"],
        rows,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="share of the paper's problems; 0 for none")
    parser.add_argument("--mmlu-pro", type=Path, metavar="DIR")
    parser.add_argument("--gsm8k", type=Path, metavar="FILE")
    parser.add_argument("--local", type=Path, metavar="DIR", help="a run of jobs/local.toml")
    options = parser.parse_args()
    if options.scale:
        asyncio.run(measure_stage(options.scale))
    datasets = {"Small models (tuned on)": (load_small_model_groups(), ["answer", "chain"])}
    if options.mmlu_pro:
        datasets["MMLU-Pro"] = load_mmlu_pro_groups(options.mmlu_pro), ["answer", "style"]
    if options.gsm8k:
        datasets["GSM8K"] = load_gsm8k_groups(options.gsm8k), ["answer"]
    if options.local:
        datasets["Granite's chains"] = (
            load_run_groups(options.local, "self_refine", "granite", "seed"),
            ["chain"],
        )
        datasets["The mix's chains"] = (
            load_run_groups(options.local, "self_refine", "mix", "drawn"),
            ["answer", "style"],
        )
    compare_local_embedders(datasets)
