"""The stages of a run, in order: generation or importing, grading, embedding, analysis and report."""
