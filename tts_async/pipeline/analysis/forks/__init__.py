"""The analysis of arms: experiments that start from a `fork` or an `initial_answer`."""
