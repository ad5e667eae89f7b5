"""lm-eval's API model under its SQLite cache. Its task and metric layers are left out, in its favour."""

import json

from assignment import IN_FLIGHT, MAX_TOKENS, MODEL, URL, read_questions
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.api_models import JsonChatStr
from lm_eval.models.openai_completions import LocalChatCompletion

model = LocalChatCompletion(model=MODEL, base_url=f"{URL}/chat/completions", num_concurrent=IN_FLIGHT)
sampling = {"max_gen_toks": MAX_TOKENS, "temperature": 1.0, "until": []}
chats = (JsonChatStr(json.dumps([{"role": "user", "content": question}])) for question in read_questions())
requests = [Instance("generate_until", {}, (chat, sampling), index) for index, chat in enumerate(chats)]
CachingLM(model, "cache.db").generate_until(requests)
