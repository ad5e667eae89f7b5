"""The client that every model call goes through. It enforces the budget and records each response.

A `Client` needs a job's models and endpoints, but no run directory: it writes its records to a `RowSink`.
`client` dispatches calls to `endpoints`, `budget` and `cost_control` limit their cost, and `recorder` stores
them. `cost_reconciliation` looks up the cost of calls whose responses were lost.
"""
