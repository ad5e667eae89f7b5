"""Processing of a run in batches of whole problems, with bounded memory and any number of workers."""
