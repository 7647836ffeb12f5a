"""A Pydantic AI agent that runs its code in a sandbox, and sees its plots.

    pip install pydantic-ai-slim matplotlib
    python examples/pydantic_agent.py [PROVIDER:MODEL]

With no model named, a script plays the model, so this needs no account.
"""

import asyncio
import sys

from pydantic_ai import Agent, BinaryContent, RunContext, ToolReturn
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import FunctionModel

from sandbox_kernels import AsyncSandbox

agent = Agent(deps_type=AsyncSandbox)


@agent.instructions
async def about_the_sandbox(context: RunContext[AsyncSandbox]) -> str:
    return await context.deps.describe()


@agent.tool
async def execute_code(context: RunContext[AsyncSandbox], code: str) -> ToolReturn:
    """Run a cell of code, and get its output and its plots."""
    cell = await context.deps.run(code)
    plots = [
        BinaryContent(each.data, media_type="image/png")
        for each in cell.images
        if each.mime_type == "image/png"
    ]
    return ToolReturn(cell.for_model(), content=plots or None)


def scripted_model(messages, info):
    parts = messages[-1].parts
    results = [part.content for part in parts if isinstance(part, ToolReturnPart)]
    if not results:
        code = "import matplotlib.pyplot as plt\ny = [n * n for n in range(10)]\nprint(sum(y))\nplt.plot(y);"
        return ModelResponse([ToolCallPart("execute_code", {"code": code})])
    shown = [each for part in parts if isinstance(part, UserPromptPart) for each in part.content]
    plots = sum(isinstance(each, BinaryContent) for each in shown)
    total = next(line for line in results[0].splitlines() if line.isdigit())  # A notice may come first.
    return ModelResponse([TextPart(f"The sum is {total}. Plots seen: {plots}.")])


async def main(model):
    async with AsyncSandbox(memory="1G") as box:
        result = await agent.run("Plot the first ten squares, and give their sum.", deps=box, model=model)
    print(result.output)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else FunctionModel(scripted_model)))
