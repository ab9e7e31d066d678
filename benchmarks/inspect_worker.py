"""The harness's workload on Inspect. It runs in Inspect's own environment, and answers a count with the seconds."""

import asyncio
import base64
import json
import os
import sys
import tempfile
import time
from typing import Any

import uvloop
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import tool

_AT_ONCE = 32


def evaluate(samples: int, calls: int, result_bytes: int) -> None:
    def lookup() -> Any:
        async def execute(query: str) -> str:
            """Look something up.

            Args:
                query: What to look up.
            """
            return base64.b64encode(os.urandom(result_bytes)).decode()[:result_bytes]

        return execute

    def scripted(messages: list[Any], *_: object) -> Any:
        if (made := sum(message.role == "tool" and message.error is None for message in messages)) < calls:
            output = ModelOutput.for_tool_call("mockllm", "lookup", {"query": f"part {made}"})
        else:
            output = ModelOutput.from_content("mockllm", "The answer is 42.")
        output.usage = ModelUsage(input_tokens=256, output_tokens=16, total_tokens=272)  # spares it the tokenizer
        return output

    task = Task(
        dataset=[Sample(input=f"Question {number}", target="42") for number in range(samples)],
        solver=[use_tools(tool(lookup)()), generate()],
        scorer=includes(),
        message_limit=2 * calls + 3,
    )
    with tempfile.TemporaryDirectory() as logs:
        tuning = {"log_realtime": False, "log_buffer": samples, "max_connections": _AT_ONCE, "max_samples": _AT_ONCE}
        model = get_model("mockllm/model", custom_outputs=scripted)
        [log] = eval(task, model=model, display="none", log_dir=logs, **tuning)
    results = log.results
    if not results or results.completed_samples != samples or results.scores[0].metrics["accuracy"].value != 1:
        raise RuntimeError(f"Inspect's samples did not all pass: {log.error or results}")


def main() -> None:
    calls, result_bytes = map(int, sys.argv[1:])
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    for line in sys.stdin:
        wall, cpu = time.perf_counter(), time.process_time()
        evaluate(int(line), calls, result_bytes)
        print(json.dumps([time.perf_counter() - wall, time.process_time() - cpu]), flush=True)


if __name__ == "__main__":
    main()
