"""A tool-calling loop with no framework. The model's first cell is refused, and it recovers.

    python examples/agent_loop.py

The model here is a script, so this needs no account. For a real one, pass `solve` a function that sends the
messages and the tools to its chat API.
"""

import json

from sandbox_kernels import Sandbox

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "execute_code",
            "description": "Run a cell of code, and get its output.",
            "parameters": {
                "type": "object",
                "properties": {"code": {"type": "string"}},
                "required": ["code"],
            },
        },
    }
]


def solve(model, box, task, most_turns=10):
    messages = [{"role": "system", "content": box.describe()}, {"role": "user", "content": task}]
    for _ in range(most_turns):
        reply = model(messages, TOOLS)
        messages.append(reply)
        if not reply.get("tool_calls"):
            return reply["content"]
        for call in reply["tool_calls"]:
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": execute(box, call)})
    raise RuntimeError(f"The model had no answer after {most_turns} turns.")


def execute(box, call):
    try:
        code = str(json.loads(call["function"]["arguments"])["code"])
    except (ValueError, KeyError, TypeError):
        return 'The arguments must be JSON of the form {"code": "..."}.'
    # An error, a refusal and a timeout are all results, and each tells the model what to do next.
    answer = box.run(code).for_model()
    print(f">>> {code}\n{answer}\n")
    return answer


def scripted_model(messages, tools):
    last = messages[-1]
    if last["role"] == "user":
        code = "!awk -F, '{total += $2} END {print total}' sales.csv"
    elif "PolicyViolation" in last["content"]:
        code = "import csv\nsum(int(row['units']) for row in csv.DictReader(open('sales.csv')))"
    else:
        return {"role": "assistant", "content": f"We sold {last['content']} units."}
    function = {"name": "execute_code", "arguments": json.dumps({"code": code})}
    return {
        "role": "assistant",
        "tool_calls": [{"id": f"call-{len(messages)}", "type": "function", "function": function}],
    }


if __name__ == "__main__":
    with Sandbox(memory="1G", policy="strict") as box:
        box.write_file("sales.csv", "month,units\nJan,12\nFeb,30\n")
        print(solve(scripted_model, box, "How many units did we sell? See sales.csv."))
