"""Programs that use agent frameworks as their own docs do, and print what they got as JSON.

They run in an environment of their own. The frameworks find the router by OPENAI_BASE_URL.
"""

import json
import sys

import agents
import openai
import pydantic_ai
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

MODEL = "demask-demo"
PROMPT, RESULT = sys.argv[1:]
saved = []


class Person(BaseModel):
    name: str
    age: int
    city: str
    job: str


class People(BaseModel):
    people: list[Person]


def save(people: list[Person]) -> str:
    """Saves people."""
    saved.extend(person.model_dump() for person in people)
    return RESULT


def openai_typed():
    messages = [{"role": "user", "content": PROMPT}]
    completions = openai.OpenAI().chat.completions
    completion = completions.parse(model=MODEL, messages=messages, response_format=People)
    return completion.choices[0].message.parsed.model_dump()


def langchain_typed():
    return ChatOpenAI(model=MODEL).with_structured_output(People).invoke(PROMPT).model_dump()


def langchain_tools():
    save_tool = tool(save)
    model = ChatOpenAI(model=MODEL).bind_tools([save_tool])
    messages = [HumanMessage(PROMPT)]
    messages.append(model.invoke(messages))
    messages.append(save_tool.invoke(messages[-1].tool_calls[0]))
    return "".join(chunk.content for chunk in model.stream(messages))


def pydantic_ai_typed():
    agent = pydantic_ai.Agent(f"openai-chat:{MODEL}", output_type=pydantic_ai.NativeOutput(People))
    return agent.run_sync(PROMPT).output.model_dump()


def pydantic_ai_typed_by_a_tool():
    agent = pydantic_ai.Agent(f"openai-responses:{MODEL}", output_type=People)
    return agent.run_sync(PROMPT).output.model_dump()


def openai_agents_typed():
    agent = agents.Agent(name="Clerk", model=MODEL, output_type=People)
    return agents.Runner.run_sync(agent, PROMPT).final_output.model_dump()


def openai_agents_tools():
    agent = agents.Agent(name="Clerk", model=MODEL, tools=[agents.function_tool(save)])
    return agents.Runner.run_sync(agent, PROMPT).final_output


outcomes = {}
for program in (
    *(langchain_typed, pydantic_ai_typed, pydantic_ai_typed_by_a_tool, openai_agents_typed),
    *(openai_typed, langchain_tools, openai_agents_tools),
):
    saved.clear()
    outcomes[program.__name__] = {"output": program(), "saved": list(saved)}
print(json.dumps(outcomes))
