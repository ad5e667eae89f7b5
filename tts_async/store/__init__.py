"""The run directory: its tables, manifest and locks.

`schemas` defines the tables. `Run` reads a run directory and `RunWriter` writes one. `recovery` repairs the
tables after a crash, and `migration` upgrades older formats. `retired` removes rows without deleting
them, and `merge` combines runs.
"""
