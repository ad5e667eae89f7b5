"""Other tools, each run from its own environment on the same workload as tts-async."""
