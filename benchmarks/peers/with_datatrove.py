"""datatrove's inference runner, with checkpoints, its request cache and uncompressed JSONL output."""

from typing import Any

from assignment import IN_FLIGHT, MAX_TOKENS, MODEL, URL, read_questions
from datatrove.data import Document
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.inference.run_inference import InferenceConfig, InferenceRunner
from datatrove.pipeline.writers import JsonlWriter


async def generate_answer(document: Document, generate: Any) -> Any:
    return await generate(
        {"messages": [{"role": "user", "content": document.text}], "max_tokens": MAX_TOKENS}
    )


config = InferenceConfig(
    server_type="endpoint",
    model_name_or_path=MODEL,
    endpoint_url=URL.removesuffix("/v1"),
    max_concurrent_generations=IN_FLIGHT,
)
writer = JsonlWriter("out", output_filename="${rank}_${chunk_index}.jsonl", compression=None)
runner = InferenceRunner(generate_answer, config, writer, checkpoints_local_dir="checkpoints")
documents = [Document(question, str(index)) for index, question in enumerate(read_questions())]

if __name__ == "__main__":
    LocalPipelineExecutor([documents, runner], logging_dir="logs").run()
