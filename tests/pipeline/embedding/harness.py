"""A harness that runs the embed stage on a stored run, against a mock summariser and embedder."""

import numpy as np
import polars as pl
from aiohttp import web

from tests.harness import get_prompt
from tests.runs import make_run, open_test_session
from tts_async.config.job import Job
from tts_async.datasets.problem import Problem
from tts_async.graders.final_answer import extract_final_answer
from tts_async.pipeline.embedding.stage import EmbedStage
from tts_async.store.run import Run
from tts_async.store.writer import RunWriter
from tts_async.utils.hashing import stable_hash


def compute_mock_vector(text):
    return np.random.default_rng(stable_hash(text)).normal(size=4)


def normalize_vector(vector):
    return vector / np.linalg.norm(vector)


def make_chain(texts, **columns):
    """Return answer rows with `texts` as consecutive steps."""
    return [{"text": text, "step": step, **columns} for step, text in enumerate(texts, 1)]


def make_interleaved_chains(problem_count, state_count):
    """Return one chain per problem, interleaved by step as in a real run."""
    rows = [
        make_chain([f"answer {problem}.{state}" for state in range(state_count)], problem=f"p{problem}")
        for problem in range(problem_count)
    ]
    return [row for step in zip(*rows, strict=True) for row in step]


class EmbeddingHarness:
    """A stored run and its mock models.

    To override a response, set `on_embed` or `on_summary` to a function that returns it, or None for the
    default.
    """

    def __init__(self, run_directory, server):
        self.directory, self.server = run_directory, server
        self.on_embed = self.on_summary = lambda request: None
        server.script = self._respond

    def store_answers(self, answers, **analysis):
        ids = dict.fromkeys(row.get("problem", "p0") for row in answers)
        problems = [Problem("b", name, f"Question {name}?", None) for name in ids]
        run = make_run(self.directory, job=self._make_job(**analysis), problems=problems, answers=answers)
        final = pl.col("text").map_elements(extract_final_answer, pl.String)
        with RunWriter(self.directory) as writer:
            writer.replace_table(
                "grades", run.answers().select("key", final=final, outcome=pl.lit("no_gold")).collect()
            )

    def update_job(self, **analysis):
        manifest = self.run.manifest
        manifest.job = self._make_job(**analysis)
        manifest.save(self.directory)

    @property
    def run(self):
        return Run(self.directory)

    async def run_stage(self, prepare=lambda session: None):
        """Run the stage after calling `prepare`, and record its requests in `batches` and `prompts`."""
        self.batches, self.prompts = [], []
        async with open_test_session(self.directory) as self.session:
            prepare(self.session)
            self.missing = await EmbedStage().run(self.session)

    @property
    def embedded_texts(self):
        return sorted(text for batch in self.batches for text in batch)

    def read_rows(self, seed=0):
        vectors = self.run.open_table("vectors").scan().collect().rename({"key": "vector_key"})
        rows = self.run.open_table("embedded").read().filter(analysis_seed=seed)
        answers = self.run.open_table("answers").scan().collect()
        return rows.join(answers, on="key").join(vectors, on="vector_key", how="left")

    def read_vectors(self, seed=0):
        """Return the vector of each answer text under the analysis `seed`."""
        return dict(self.read_rows(seed).select("text", "vector").rows())

    def _make_job(self, budget=None, **analysis):
        # A summary costs $0.005 and its vector $0.001.
        summarizer = {"max_tokens": 50, "usd_per_million": {"input": 0, "output": 100}}
        embedder = {"usd_per_million": {"input": 10}}
        models = {"m": summarizer, "s": summarizer, "s2": summarizer, "e": embedder, "e2": embedder}
        common_settings = {"benchmark": "b", "model": "m", "seeds": 1}
        return Job(
            experiments=[
                common_settings | {"method": "self_refine", "states": 2},
                common_settings | {"method": "parallel", "states": 1, "independent": True},
            ],
            benchmarks={"b": {"path": "-"}},
            name="job",
            budget_usd=budget,
            endpoints={"here": {"urls": [self.server.url], "retries": 0, "max_concurrency": 4}},
            models={name: {"endpoint": "here", "name": name, **model} for name, model in models.items()},
            analysis={"embedder": "e"} | analysis,
        )

    def _respond(self, body):
        if "input" not in body:
            self.prompts.append(prompt := get_prompt(body))
            summary = f"Summary {body['seed']} of {prompt.split('Solution:')[1].split()[:2]}"
            # The embedder bills 100 tokens per text, which would exceed the reservation of a shorter text.
            return self.on_summary(prompt) or summary.ljust(100, ".")
        self.batches.append(texts := body["input"])
        if (reply := self.on_embed(texts)) is not None:
            return reply
        data = [
            {"index": index, "embedding": compute_mock_vector(text).tolist()}
            for index, text in enumerate(texts)
        ]
        return web.json_response({"data": data, "usage": {"prompt_tokens": 100 * len(texts)}})
