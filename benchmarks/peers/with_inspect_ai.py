"""inspect-ai with its eval log. No scorer, display, live view or control server."""

from assignment import IN_FLIGHT, MAX_TOKENS, MODEL, STREAM, TOOLS, URL, read_questions
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import ToolDef


async def add(a: int, b: int) -> int:
    return a + b


tool = ToolDef(add, "add", "Add two numbers.", {"a": "A number.", "b": "A number."})

eval(
    Task(
        dataset=[Sample(input=question) for question in read_questions()],
        solver=[use_tools(tool), generate()] if TOOLS else generate(),
    ),
    model=f"openai-api/simulator/{MODEL}",
    model_base_url=URL,
    model_args={"api_key": "none", "stream": STREAM},
    max_connections=IN_FLIGHT,
    max_tokens=MAX_TOKENS,
    log_dir="logs",
    log_realtime=False,
    ctl_server=False,
    display="none",
)
