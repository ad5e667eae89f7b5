"""Scheduling, rate limiting and retries for the requests to one endpoint.

`pool.Pool` takes each request (`calls`) through these steps:

1. `dispatcher` queues it by priority until `adaptive_limiter` and a replica (`routes`) have capacity.
2. The server's dialect builds the request body, and `replica` sends it.
3. The dialect parses the response into a result or a `ProviderError`.
4. After an error, `retries` decides whether to resend the request, fail it, or stop the model.
"""
