"""Teaches the demo model new ways to be asked for a sorted list: `python -m examples.rl.train`.

Each round samples groups from a server, takes one step of policy gradient, and sends the weights
back. An answer counts as good if it beats the others of its group.
"""

import random
import secrets
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import click
import torch

from demask import Admin, Client
from demask_launcher.child import serving
from demask_shard.models.loading.checkpoint import DEMO_MODEL
from demo.network import Network, load_network
from examples.rl.replay import Rollout, replayed_logprobs

# The model was not trained on these, and often answers them with a number too many.
PHRASES = ("Order {}", "Rank these: {}", "Arrange {}")
PROMPTS_PER_ROUND = 12
GROUP_SIZE = 8
TEMPERATURE = 1.5
MAX_TOKENS = 24
LEARNING_RATE = 1e-4
TEST_PROMPTS = 100


class Problem(NamedTuple):
    chat: list[dict[str, str]]
    answer: str


def draw_problems(count: int, seed: str) -> list[Problem]:
    rng = random.Random(seed)
    problems = []
    for _ in range(count):
        numbers = rng.sample(range(100), rng.randint(3, 6))
        prompt = rng.choice(PHRASES).format(", ".join(map(str, numbers)))
        answer = ", ".join(map(str, sorted(numbers)))
        problems.append(Problem([{"role": "user", "content": prompt}], answer))
    return problems


def sample_group(client: Client, problem: Problem, seed: int) -> tuple[list[Rollout], list[float]]:
    """Returns the group's rollouts and their rewards."""
    replies = client.generate_group(
        problem.chat,
        n=GROUP_SIZE,
        temperature=TEMPERATURE,
        seed=seed,
        max_tokens=MAX_TOKENS,
        rule="fixed",
        steps=2,
        return_tail=True,
    )
    prompt_ids = client.tokenize(problem.chat)
    rewards = [float(reply.text == problem.answer) for reply in replies]
    return [Rollout(prompt_ids, reply) for reply in replies], rewards


def learn(
    network: Network,
    optimizer: torch.optim.Optimizer,
    groups: list[tuple[list[Rollout], list[float]]],
) -> None:
    optimizer.zero_grad()
    for rollouts, rewards in groups:
        advantages = torch.tensor(rewards) - sum(rewards) / len(rewards)
        if advantages.any():  # A group whose answers are all right, or all wrong, teaches nothing.
            loss = -(advantages * replayed_logprobs(network, rollouts, TEMPERATURE)).mean()
            torch.autograd.backward(loss)
    torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
    optimizer.step()


def evaluate(client: Client, threads: ThreadPoolExecutor) -> str:
    problems = draw_problems(TEST_PROMPTS, seed="test")
    replies = list(
        threads.map(lambda problem: client.generate(problem.chat, max_tokens=MAX_TOKENS), problems)
    )
    right = sum(reply.text == each.answer for reply, each in zip(replies, problems, strict=True))
    return f"{right}/{len(problems)} right with {replies[0].weights_version or 'the first weights'}"


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(1), default=20, show_default=True)
def main(rounds: int) -> None:
    network = Network().eval()  # In training mode it would also move its experts' biases.
    load_network(network, DEMO_MODEL)
    optimizer = torch.optim.Adam(network.parameters(), lr=LEARNING_RATE)

    key = secrets.token_hex()
    with (
        serving({"DEMASK_ADMIN_KEY": key}, device="cpu", log_level="warning") as address,
        Client(address) as client,
        Admin(address, api_key=key) as admin,
        ThreadPoolExecutor(PROMPTS_PER_ROUND) as threads,
    ):
        print(evaluate(client, threads))
        for number in range(1, rounds + 1):
            problems = draw_problems(PROMPTS_PER_ROUND, seed=f"round {number}")
            sampling = [
                threads.submit(sample_group, client, problem, seed=number * GROUP_SIZE)
                for problem in problems
            ]
            groups = [each.result() for each in sampling]
            learn(network, optimizer, groups)
            admin.update_weights(network.published(), version=f"round-{number}")
            rewards = [reward for _, of_group in groups for reward in of_group]
            print(f"round {number:2}: mean reward {sum(rewards) / len(rewards):.2f}", flush=True)
        print(evaluate(client, threads))


if __name__ == "__main__":
    main()
