"""FedSGD at a client."""

from collections.abc import Mapping

from endpoint_functions.learners.base import Learner
from endpoint_functions.train.client import Client, denominator_a_sample
from endpoint_functions.wire.tensors import Tensors

SURPLUS = "surplus"
"""How much more than its samples a client's loss divides by."""


class GradientLearner(Learner):
    sends: Mapping[str, str] = {"gradient": "weights"}

    def train(self, client: Client) -> Mapping[str, Tensors]:
        gradient = client.gradient(client.training.steps)
        # Updates are averaged by samples, and the pooled loss may be a mean over something else.
        if (weight := denominator_a_sample(client)) != 1:
            client.scalars[SURPLUS] = client.samples * (weight - 1)
            gradient = {name: own * weight for name, own in gradient.items()}
        return {"gradient": client.weights() | gradient}
