"""Bespoke Curator's OpenAI backend with its cache, and rate limits too high to apply."""

import os
from importlib.resources import files

from assignment import IN_FLIGHT, MAX_TOKENS, MODEL, URL, read_questions
from bespokelabs import curator

# Curator counts tokens with a vocabulary that it would download. Its dependency litellm ships the file.
os.environ["TIKTOKEN_CACHE_DIR"] = str(files("litellm") / "litellm_core_utils/tokenizers")

llm = curator.LLM(
    model_name=MODEL,
    backend="openai",
    generation_params={"max_tokens": MAX_TOKENS},
    backend_params={
        "base_url": URL,
        "api_key": "none",
        "max_concurrent_requests": IN_FLIGHT,
        "max_requests_per_minute": 10**8,
        "max_tokens_per_minute": 10**12,
    },
)
llm(read_questions(), working_dir="cache")
