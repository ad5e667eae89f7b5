"""`make bench`: run each benchmark in a separate process.

`ONLY=name` selects benchmarks. `AGAINST=commit` first runs each one at that commit, if it exists there.
Other options, such as `--scale=0.1`, are passed to each benchmark.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.source_trees import REPOSITORY, export_commit, prepare_source_tree

BENCHMARK_NAMES = """
    client_cpu scheduling real_vllm rate_limit budget
    streaming long_replies resume logprobs importing grading code code_labels code_load
    embedding analysis calibration tree_calibration forks report view stopping
    merging serve commands first_run local_accuracy
""".split()  # noqa: SIM905


def run_benchmark(name: str, tree: Path, title: str, options: list[str]) -> bool:
    """Run benchmark `name` with `options` on the code in `tree`, and return whether it succeeded."""
    print(f"\n## {title}\n", flush=True)
    environment = prepare_source_tree(tree)
    return not subprocess.run(
        [sys.executable, "-m", f"benchmarks.{name}", *options], cwd=tree, env=environment
    ).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=BENCHMARK_NAMES)
    parser.add_argument("--against", metavar="COMMIT")
    arguments, options = parser.parse_known_args()
    failed = []
    with TemporaryDirectory() as baseline_tree:
        if commit := arguments.against:
            export_commit(commit, Path(baseline_tree))
        for name in arguments.names:
            if Path(baseline_tree, "benchmarks", f"{name}.py").exists():
                run_benchmark(name, Path(baseline_tree), f"{name}, at {commit}", options)
            if not run_benchmark(name, REPOSITORY, name, options):
                failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
