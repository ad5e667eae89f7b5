"""Everything that talks to a model server.

- `client` is the entry point. It sends a job's requests within the budget and records the results.
- `pool` schedules, rate-limits and retries the requests to one endpoint.
- `providers` describes each provider's API. To add a provider, add a `Dialect` subclass there.
- `local` runs a model server on this machine's CPU.
"""
