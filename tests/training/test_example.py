"""The loop in examples/rl."""

import torch

from demask_shard.models.loading.checkpoint import DEMO_MODEL
from demo.network import Network, load_network
from examples.rl.replay import replayed_logprobs
from examples.rl.train import Problem, learn, sample_group
from tests.support.servers import user

# The prompt ends so near a block's end that the answer takes two blocks.
PROBLEM = Problem(user("Order 42, 7, 93, 15, 61, 28"), answer="")


def test_the_trainer_replays_the_servers_logprobs_and_learns_from_them(demo):
    network = Network().eval()
    load_network(network, DEMO_MODEL)
    rollouts, _ = sample_group(demo.client, PROBLEM, seed=1)
    served = torch.tensor([sum(reply.logprobs + reply.tail.logprobs) for _, reply in rollouts])
    assert max(rollouts[0].reply.fixed_at + rollouts[0].reply.tail.fixed_at) > 1
    before = replayed_logprobs(network, rollouts, temperature=1.0).detach()
    torch.testing.assert_close(before, served, atol=1e-3, rtol=0)

    rewarded = int(before.argmin())
    rewards = [float(index == rewarded) for index in range(len(rollouts))]
    learn(network, torch.optim.Adam(network.parameters(), lr=1e-5), [(rollouts, rewards)])
    assert replayed_logprobs(network, rollouts, temperature=1.0)[rewarded] > before[rewarded]
