"""An open run directory: the `Session` that every stage receives, and how a job is applied to the run."""
