"""The `serve` command's server, which exposes a job's experiments as OpenAI-compatible models.

`app` and `protocol` handle HTTP, and `service` admits each request for one of the `models`. `request_handler`
runs the request's trajectory with the same methods, client and budget as a run, in the order set by
`fair_queueing`. `request_records` collects its results, and `request_store` optionally stores them.
`spend_file` carries the spend across restarts, and `log` prints messages for the operator.
"""
