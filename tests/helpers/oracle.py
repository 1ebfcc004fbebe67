"""The definition as a float64 loop over one episode's nodes. It uses nothing of the library."""

import itertools

import numpy as np


def episodes(ids):
    """(id, positions) for each episode of a row."""
    for episode, run in itertools.groupby(range(len(ids)), key=ids.__getitem__):
        if episode > 0:
            yield episode, list(run)


def hops(positions, mask, ends, clock):
    """An episode's nodes, and whether the hop that leaves each one decays."""
    generated = [t for t in positions if mask[t]]
    if clock == "all_token" and generated:
        nodes = list(range(generated[0], generated[-1] + 1))
        return nodes, [True] * len(nodes)
    if clock != "turn":
        return generated, [True] * len(generated)
    if ends is None:
        return generated, [t == positions[-1] or not mask[t + 1] for t in generated]
    return generated, [bool(ends[t]) for t in generated]


def walk(action_mask, clock, lambda_, turn_ends, segment_ids):
    """(row, index of a per-episode argument, nodes, decays, λ) for each episode with nodes."""
    mask = np.asarray(action_mask)
    for row in np.ndindex(mask.shape[:-1]):
        flags = mask[row].tolist()
        ids = [1] * len(flags) if segment_ids is None else np.asarray(segment_ids)[row].tolist()
        ends = None if turn_ends is None else np.asarray(turn_ends)[row].tolist()
        for episode, positions in episodes(ids):
            nodes, decays = hops(positions, flags, ends, clock)
            if nodes:
                rate = lambda_
                if hasattr(lambda_, "alpha"):
                    rate = max(0, 1 - 1 / (lambda_.alpha * (sum(decays[:-1]) + 1)))
                yield row, row if segment_ids is None else (*row, episode - 1), nodes, decays, rate


def at(rate, row, position):
    """A scalar rate, or a rate per position at the position that a hop leaves."""
    return float(rate[row][position]) if isinstance(rate, np.ndarray) and rate.ndim else rate


def gae(
    values,
    action_mask,
    *,
    clock,
    gamma,
    lambda_,
    outcome=None,
    rewards=None,
    turn_ends=None,
    segment_ids=None,
    next_value=None,
    next_advantage=None,
):
    values, mask = np.asarray(values, np.float64), np.asarray(action_mask) != 0
    rewards = np.zeros(mask.shape) if rewards is None else np.asarray(rewards, np.float64)
    advantages, targets = np.zeros(mask.shape), np.zeros(mask.shape)
    for row, slot, nodes, decays, rate in walk(mask, clock, lambda_, turn_ends, segment_ids):
        final, value, advantage = (
            0.0 if x is None else float(np.asarray(x)[slot] if np.ndim(x) else x)
            for x in (outcome, next_value, next_advantage)
        )
        v, r = values[row][nodes].tolist(), np.where(mask[row], rewards[row], 0)[nodes].tolist()
        r[-1] += final
        found = []
        for j in reversed(range(len(nodes))):
            big_g, big_l = (at(x, row, nodes[j]) for x in ((gamma, rate) if decays[j] else (1, 1)))
            # γλ is not formed: its rounding error would add up over a long row.
            advantage = r[j] + big_g * (value + big_l * advantage) - v[j]
            value = v[j]
            found.append(advantage)
        advantages[row][nodes] = found[::-1]
        targets[row][nodes] = advantages[row][nodes] + v
    return np.where(mask, advantages, 0), targets


def terminal_weights(action_mask, *, clock, gamma, lambda_, turn_ends=None, segment_ids=None):
    weights = np.zeros(np.shape(action_mask))
    for row, _, nodes, decays, rate in walk(action_mask, clock, lambda_, turn_ends, segment_ids):
        hops = zip(nodes[:-1], decays, strict=False)
        factors = [at(gamma, row, t) * at(rate, row, t) if decay else 1 for t, decay in hops]
        weights[row][nodes] = np.cumprod([1, *factors[::-1]])[::-1]
    return np.where(np.asarray(action_mask) != 0, weights, 0)


def zigzag(x, shards):
    chunks = np.split(np.asarray(x), 2 * shards, -1)
    return np.concatenate([c for r in range(shards) for c in (chunks[r], chunks[-1 - r])], -1)


def groups(mask, ends, over):
    """The generated positions of each turn of one episode, or of all of it."""
    nodes, decays = hops(range(len(mask)), mask, ends, "turn")
    found = [[]]
    for t, ends_turn in zip(nodes, decays, strict=True):
        found[-1].append(t)
        if over == "token" or (over == "turn" and ends_turn):
            found.append([])
    return [group for group in found if group]


def pool(x, mask, ends, over, how):
    reduce = {"sum": np.sum, "mean": np.mean, "first": lambda x: x[0], "last": lambda x: x[-1]}
    result = np.zeros(len(mask))
    for group in groups(mask, ends, over):
        result[group] = reduce[how](np.asarray(x, np.float64)[group])
    return result


def step_gae(values, rewards, next_values, terminated, truncated, gamma, lambda_, valid=None):
    """Time-major."""
    advantages, following = np.zeros(np.shape(values)), 0.0
    gamma, lambda_ = (np.broadcast_to(x, advantages.shape) for x in (gamma, lambda_))
    for t in reversed(range(len(values))):
        bootstrap = np.where(terminated[t], 0, gamma[t] * np.float64(next_values[t]))
        trace = np.where(terminated[t] | truncated[t], 0, gamma[t] * lambda_[t] * following)
        following = rewards[t] + bootstrap - values[t] + trace
        advantages[t] = following = np.where(True if valid is None else valid[t], following, 0)
    return advantages, np.where(True if valid is None else valid, advantages + values, 0)
