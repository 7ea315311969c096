"""A trellis over a doubled codebook: which level an index means, and the search for the best path.

The 2^(bits + 1) levels are dealt in turn into four subsets. An index's lowest bit is its branch bit, and
the rest, m, picks a level within a subset. The subset follows from the last few branch bits alone:

    level = levels[4 m + 2 parity(taps[1] & h) + parity(taps[0] & h)]

where bit i of h is the branch bit of the coordinate i places back, and 0 before the first. The taps
are two bit masks that define the trellis. So although encoding is a search along the vector, all coordinates
decode at once.
"""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

Taps = tuple[int, int]


def subset(history: int, taps: Taps) -> int:
    """The subset, 0 to 3, of a coordinate whose own and earlier branch bits are the bits of `history`."""
    return 2 * ((taps[1] & history).bit_count() & 1) + ((taps[0] & history).bit_count() & 1)


def state_count(taps: Taps) -> int:
    """The number of states. A state is the earlier branch bits that the taps can still reach."""
    return 1 << (max(taps).bit_length() - 1)


def level_numbers(indices: Tensor, taps: Taps) -> Tensor:
    """(..., count) stored indices -> each coordinate's place among the levels."""
    memory, count = max(taps).bit_length() - 1, indices.shape[-1]
    branches = pad(indices & 1, (memory, 0))
    numbers = 4 * (indices >> 1)
    # Parity is linear, so each branch bit that is set flips its own part of the subset.
    for back in range(memory + 1):
        if flips := subset(1 << back, taps):
            numbers ^= flips * branches[..., memory - back : memory - back + count]
    return numbers


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def _branch_subsets(taps: Taps, device: torch.device) -> Tensor:
    """Each branch's subset. It is kept, since copying it to a GPU at every step would wait for the GPU."""
    return torch.tensor([subset(h, taps) for h in range(2 * state_count(taps))], device=device)


def search(y: Tensor, levels: Tensor, taps: Taps) -> Tensor:
    """Viterbi's algorithm: (..., count) -> the stored indices whose levels are nearest to each vector."""
    shape, count, states = y.shape, y.shape[-1], state_count(taps)
    y = y.reshape(-1, count).T.contiguous()  # (count, vectors)
    subsets = levels.view(-1, 4).T.contiguous()  # (4, levels in a subset)
    # Whichever subset a path offers a coordinate, it takes the nearest level of that subset.
    nearest = torch.stack([torch.bucketize(y, (s[1:] + s[:-1]) / 2) for s in subsets], dim=1)
    errors = (subsets.expand(count, -1, -1).gather(2, nearest) - y[:, None]).square()  # (count, 4, vectors)

    # Forward, `cost` is the least squared error of any path into each state. Branch h, of 2 * states, leaves
    # state h >> 1 and enters state h % states, so the branches h and h + states compete for one state.
    labels = _branch_subsets(taps, y.device)
    cost = y.new_full((states, y.shape[1]), torch.inf)
    cost[0] = 0
    high_won = y.new_empty(count, *cost.shape, dtype=torch.bool)
    for j in range(count):
        branch_costs = errors[j].index_select(0, labels).unflatten(0, (states, 2)) + cost[:, None]
        low, high = branch_costs.view(2, *cost.shape)
        torch.lt(high, low, out=high_won[j])
        cost = torch.minimum(low, high)

    # Backward, follow the winning branches from the cheapest last state.
    state, indices = cost.argmin(0, keepdim=True), torch.empty_like(nearest[:, 0])
    for j in reversed(range(count)):
        branch = state + states * high_won[j].gather(0, state)
        within_subset = nearest[j].gather(0, labels[branch])
        indices[j] = (2 * within_subset + (branch & 1))[0]
        state = branch >> 1
    return indices.T.reshape(shape)
