"""An OpenAI-compatible mock server with planted attractors and configurable latencies and errors."""
