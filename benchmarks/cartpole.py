"""Federated DQN on CartPole-v1, with an environment and a replay buffer at each of four clients.

    python -m benchmarks.cartpole [SEED...]

A run stops when the clients' own evaluation passes the goal. The model then plays 100 episodes with
other seeds, outside fedspan, and their mean return must pass 195.
"""

import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import torch
from torch import nn

from benchmarks.common import print_table
from orchestrator import Data, Federation, Model, Run, Site, Training

GOAL, STOP_AT, CLIENTS, MOST_ROUNDS = 195, 230, 4, 100
TRAINING = Training(optimizer="adam", lr=0.002, steps=100, batch_size=64)


def train(seed: int, out: str) -> Run:
    clients = Data("CartPole-v1", episodes=20, explore=1000).split(CLIENTS)
    with ThreadPoolExecutor(1) as here, Federation([Site("here", clients, executor=here)]) as sites:
        return sites.train(
            Model("mlp", hidden=[64, 64]),
            objective="dqn",
            rounds=MOST_ROUNDS,
            training=TRAINING,
            seed=seed,
            out=out,
            on_round=lambda record: record["test_return"] >= STOP_AT,
        )


@torch.no_grad()
def play(model: nn.Module, seed: int) -> float:
    with gymnasium.make("CartPole-v1") as environment:
        (observation, _), total, over = environment.reset(seed=seed), 0.0, False
        while not over:
            action = int(model(torch.from_numpy(observation)[None]).argmax())
            observation, reward, ended, cut_short, _ = environment.step(action)
            total, over = total + float(reward), ended or cut_short
    return total


def main(seeds: list[int]) -> None:
    torch.set_num_threads(1)
    rows = []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            run = train(seed, f"{folder}/run")
            mean = statistics.mean(play(run.model, 10_000 + episode) for episode in range(100))
            rows.append((seed, len(run.history), round(mean, 1)))
    print_table(["seed", "rounds", "mean return of 100 new episodes"], rows)
    if min(mean for *_, mean in rows) < GOAL:
        sys.exit(f"a run stayed below {GOAL}")


if __name__ == "__main__":
    main([int(seed) for seed in sys.argv[1:]] or [0, 1, 2])
