"""The `embed` stage, which computes a vector for every answer that the analysis will cluster.

`selection` chooses the answers, and `texts` provides the reply or summary to embed for each. `vectors`
batches the texts for an `Embedder`, which is `local` or `remote`.
"""
