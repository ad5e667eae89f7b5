"""Random sequences of commands, job edits and kills never lose a paid response or count one twice.

The mock puts a unique serial number in each response. The oracle finds these in the raw files, without the
package's readers, keys or hashes.
"""

import json
import re
from collections import Counter, defaultdict
from itertools import count
from random import Random

import pyarrow.parquet as pq
import pytest

from tests.harness import PRICE_SETTING
from tests.store.kill_server import COMPLETED, KILLED, REFUSED, run_command, start_kill_server
from tts_async.commands.status import get_run_status
from tts_async.store import append_table
from tts_async.store.writer import RunWriter

USD_PER_RESPONSE = 0.005
CONCURRENCY = 4
KILL_PROBABILITY = 0.3
# Slightly more than the changes to the file system that each command typically makes.
MAX_CHANGE_COUNTS = {"generate": 70, "drop": 35, "undo": 60, "merge": 55}
EXPERIMENTS = {
    "self_refine": 'method = "self_refine"\nstates = {states}',
    "rsa": 'method = "rsa"\nstates = {states}\npopulation = 2\nparents = 2',
    "parallel": 'method = "parallel"\npopulation = {states}',
}


def read_serials(table_directory):
    """Return the serial number of each row in the parts and journal of a table."""
    texts, absorbed_segment = [], 0
    for path in sorted(table_directory.glob("part-*.parquet")):
        with pq.ParquetFile(path) as part:
            texts += part.read(["text"])["text"].to_pylist()
            absorbed_segment = int(part.metadata.metadata[b"absorbed_segment"])
    for path in table_directory.glob("journal-*.jsonl"):
        if int(path.stem.removeprefix("journal-")) > absorbed_segment:
            texts += [json.loads(line)["text"] for line in path.read_bytes().split(b"\n")[:-1]]
    return [int(re.match(r"serial (\d+)", text)[1]) for text in texts]


def count_stored_serials(run_directory, table="calls"):
    directories = [run_directory / table, *run_directory.glob(f"retired/[!.]*/{table}")]
    return Counter(serial for directory in directories for serial in read_serials(directory))


class Scenario:
    """A main run and two shards, with the serial numbers that each of them must hold."""

    def __init__(self, harness, run_and_kill, seed):
        self.harness, self.run_and_kill, self.random = harness, run_and_kill, Random(seed)
        self.main = harness.run_directory
        self.shards = {harness.directory / f"shard-{number}": f"{number}/2" for number in (1, 2)}
        self.job = {"states": 2, "seeds": 1, "problems": 2, "methods": ["self_refine"]}
        self.expected_serials = defaultdict(set)
        self.copied_serials = defaultdict(set)  # Those of which `retired/` may hold an identical copy.
        self.delivered_serials = []
        self.outcomes = Counter()
        serials = count()

        def create_response(_body):
            self.delivered_serials.append(serial := next(serials))
            return f"serial {serial} \\boxed{{1}}"

        harness.server.script = create_response
        self.write_job()

    def run_steps(self, step_count):
        self.generate(self.main)
        weights = {self.generate: 2, self.edit_job: 3, self.drop: 3, self.undo: 3, self.merge: 3}
        for _ in range(step_count):
            self.random.choices(list(weights), list(weights.values()))[0]()

    def write_job(self):
        separator = '\n[[experiments]]\nbenchmarks = "p"\nmodels = "a"\n'
        experiments = separator.join(EXPERIMENTS[name] for name in self.job["methods"]).format(**self.job)
        self.harness.write_problems(self.job["problems"])
        self.harness.write_job(
            experiment=experiments, seeds=self.job["seeds"], price=PRICE_SETTING, concurrency=CONCURRENCY
        )

    def edit_job(self):
        edits = {
            "states": self.random.randint(1, 4),
            "seeds": self.random.randint(1, 2),
            "problems": self.random.randint(1, 3),
            "methods": self.random.sample(list(EXPERIMENTS), self.random.randint(1, 2)),
        }
        self.job |= dict(self.random.sample(list(edits.items()), 2))
        print("edit", self.job)
        self.write_job()
        self.generate(self.select_run())

    def select_run(self):
        return self.random.choice([self.main] * 6 + [path for path in self.shards if path.exists()])

    def generate(self, directory=None):
        directory = directory or self.random.choice([self.main, *self.shards])
        self.delivered_serials = []
        status = self.execute_command(
            "generate", directory, {"job": self.harness.job_path, "shard": self.shards.get(directory)}
        )
        assert status != REFUSED
        journalled = set(self.delivered_serials)
        if status == KILLED:  # Only the responses in flight may be missing.
            journalled &= count_stored_serials(directory).keys()
            assert len(self.delivered_serials) - len(journalled) <= CONCURRENCY
            if not (directory / "plan.parquet").exists():
                self.generate(directory)
                return
        self.expected_serials[directory] |= journalled
        self.recover_and_check(directory, status)

    def drop(self):
        directory = self.select_run()
        problems = {"problems": [f"p{self.random.randrange(self.job['problems'])}"]}
        experiments = {"experiments": [self.random.choice(self.job["methods"])]}
        selection = self.random.choice([problems, experiments, problems | experiments, {"models": ["a"]}])
        self.recover_and_check(directory, self.execute_command("drop", directory, selection))

    def undo(self):
        directory = self.select_run()
        if not (drops := sorted(directory.glob("retired/drop-*"))):
            self.drop()
            return
        dropped_serials = set(read_serials(drops[-1] / "calls"))
        while (status := self.execute_command("undo", directory)) == KILLED and drops[-1].exists():
            self.check_killed_merge(directory)
        assert status != REFUSED
        self.recover_and_check(directory, status)
        assert dropped_serials <= set(read_serials(directory / "calls"))

    def merge(self):
        directory = self.select_run()
        candidates = [path for path in (self.main, *self.shards) if path.exists() and path != directory]
        candidates += sorted(directory.glob("retired/drop-*"))
        if not candidates:
            self.generate(self.random.choice(list(self.shards)))
            return
        sources = self.random.sample(candidates, self.random.randint(1, min(3, len(candidates))))
        source_serials = {serial for source in sources for serial in count_stored_serials(source)}
        # A merge that brings back a retired row leaves the retired copy, which keeps a drop complete.
        retired_serials = self.expected_serials[directory] - set(read_serials(directory / "calls"))
        self.copied_serials[directory] |= source_serials & retired_serials
        while (status := self.execute_command("merge", directory, sources)) == KILLED:
            self.check_killed_merge(directory)
        assert status == COMPLETED
        self.expected_serials[directory] |= source_serials
        self.recover_and_check(directory, status)

    def execute_command(self, name, directory, argument=None):
        if self.random.random() < KILL_PROBABILITY:
            change_count = self.random.randrange(MAX_CHANGE_COUNTS[name])
            print(name, directory.name, argument, f"with a kill after {change_count} changes")
            status = self.run_and_kill(change_count, name, directory, argument)
        else:
            print(name, directory.name, argument)
            status = run_command(name, directory, argument)
        assert status in (COMPLETED, REFUSED, KILLED)
        self.outcomes[name, status] += 1
        return status

    def check_killed_merge(self, directory):
        stored = count_stored_serials(directory)
        assert self.expected_serials[directory] <= stored.keys()
        # A kill between copying a row to `retired/` and removing it from its table leaves both.
        self.copied_serials[directory] |= {serial for serial, copies in stored.items() if copies > 1}

    def recover_and_check(self, directory, status):
        expected = self.expected_serials[directory]
        if status == KILLED:
            assert expected <= count_stored_serials(directory).keys()
            with RunWriter(directory):
                pass
        stored, live_serials = count_stored_serials(directory), read_serials(directory / "calls")
        assert stored.keys() == expected
        assert {serial for serial, copies in stored.items() if copies > 1} <= self.copied_serials[directory]
        assert len(live_serials) == len(set(live_serials))
        assert set(read_serials(directory / "answers")) <= set(live_serials)
        run_status = get_run_status(directory)
        assert run_status["calls"] == len(expected)
        assert run_status["spend"]["usd"] == pytest.approx(len(expected) * USD_PER_RESPONSE)


@pytest.fixture(scope="module")
def run_and_kill():
    with start_kill_server() as function:
        yield function


@pytest.mark.parametrize(
    ("seed", "step_count"),
    [(0, 10), (3, 12), *(pytest.param(seed, 25, marks=pytest.mark.slow) for seed in (2, 4, 5))],
)
def test_journalled_responses_stay_stored_and_counted(harness, run_and_kill, monkeypatch, seed, step_count):
    if seed % 2:  # Tables of several parts, which a merge copies whole.
        monkeypatch.setattr(append_table, "PART_BYTES", 1)
    Scenario(harness, run_and_kill, seed).run_steps(step_count)
