"""Writers of synthetic problem files in the layouts of the published benchmarks."""

import json

import polars as pl


def write_imo(directory, count=2):
    rows = [f"imo-{n},What is {n + 20} * 7?,{(n + 20) * 7},Algebra,Products,Made up\n" for n in range(count)]
    path = directory / "imo.csv"
    path.write_text("Problem ID,Problem,Short Answer,Category,Subcategory,Source\n" + "".join(rows))
    return path


def write_amo(directory, count=2):
    rows = [(n + 1, f"What is {n + 30} * 7?", f"\\boxed{{{(n + 30) * 7}}}", "number") for n in range(count)]
    rows.append((99, "Describe it.", "In words.", "description"))
    path = directory / "amo.parquet"
    pl.DataFrame(rows, ["question_id", "prompt", "answer", "answer_type"], orient="row").write_parquet(path)
    return path


def write_games(directory, count=2, task="products", get_answer=lambda n: str(n * 7)):
    def make_row(n):
        entry = {
            "question": f"What is {n} * 7?",
            "answer": get_answer(n),
            "metadata": {"source_dataset": task},
        }
        return {
            "prompt": [{"role": "user", "content": f"{entry['question']} Use <answer> tags."}],
            "extra_info": {
                "dataset_name": task,
                "entry": json.dumps(entry),
                "ground_truth": str(get_answer(n)),
            },
        }

    path = directory / "games.parquet"
    pl.DataFrame([make_row(n + 40) for n in range(count)]).write_parquet(path)
    return path


def write_arc(directory, count=2):
    path = directory / "arc" / "data" / "evaluation"
    path.mkdir(parents=True)
    for n in range(count):
        tests = [{"input": [[n, 1]], "output": [[1, n]]}, {"input": [[5], [6]], "output": [[7], [8]]}]
        task = {"train": [{"input": [[2, 3]], "output": [[3, 2]]}], "test": tests}
        (path / f"task{n}.json").write_text(json.dumps(task))
    return directory / "arc"
