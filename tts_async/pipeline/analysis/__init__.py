"""The analysis stage: computes the result tables from a run's answers, grades and vectors.

- `stage.py` runs the stage, and `tables.py` defines the result tables.
- `batching/` reads the run in batches of whole problems and distributes them to workers.
- `search/` clusters each group's answers and finds its attractors.
- `metrics/` computes each group's numerators and denominators.
- `inference/` combines those of all problems into estimates, intervals and comparisons.
"""
