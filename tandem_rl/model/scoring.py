"""How likely a model finds the sampled tokens of episodes that it need not have played."""

from collections.abc import Sequence

import numpy as np

from tandem_rl.episode import Episode
from tandem_rl.model import decoder, prefix_tree
from tandem_rl.model.placement import Model, Weights


def logprobs(
    model: Model, weights: Weights, episodes: Sequence[Episode], temperature: float
) -> list[np.ndarray]:
    """For each episode, an entry for each of its sampled tokens."""
    found, packer = [np.zeros(0)] * len(episodes), prefix_tree.Packer[int](model)
    played = [i for i, episode in enumerate(episodes) if episode.sampled]
    packer.add(played, [episodes[i].tokens for i in played])
    for numbers in packer.take_all():
        packed = [episodes[i] for i in numbers]
        pack = prefix_tree.pack(model, [e.tokens for e in packed], [e.mask for e in packed])
        model.arch.check_tokens(np.concatenate([e.tokens for e in packed]))
        logp = decoder.token_logprobs(model, weights, model.place(pack), temperature)
        each = np.split(np.asarray(logp, np.float64), np.cumsum([e.sampled for e in packed]))
        for i, values in zip(numbers, each, strict=False):  # the last part is padding
            found[i] = values
    return found
