"""Importing trajectories that other tools generated.

`sources` finds the files and selects an importer from `importers` for each. `reader` validates the rows that
the importers yield, with the functions in `parsers`. `positions` (for steps and slots) and `trees` (for IDs)
check that the rows form trajectories. `experiments` derives the job, and `stage` writes the run directory.
"""
