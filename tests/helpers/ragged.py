"""Ragged episodes with parts, cuts and unfinished turns, laid out in every way.

Each token carries its own number through `collate`, so that any result can be put back into
whole episodes and compared with the oracle on each episode alone.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np

import tbgae_jax as tb
from tests.helpers import oracle
from tests.helpers.support import assert_close, make_mesh

PLACEMENTS = {
    "one device": None,
    "rows": dict(shape=(4, 1), batch_axis="data"),
    "contiguous": dict(shape=(2, 4), batch_axis="data", time_axis="time"),
    "zigzag": dict(shape=(2, 2), batch_axis="data", time_axis="time", order="zigzag"),
    "explicit": dict(shape=(2, 4), batch_axis="data", time_axis="time", order="zigzag"),
    "shuffled": dict(order="positions"),
    "shuffled on a mesh": dict(
        shape=(2, 2), batch_axis="data", time_axis="time", order="positions"
    ),
}
OPTIONS = ("pack", "chains", "cuts", "turns")
RATES = ("scalar", "adaptive", "per position")
EPISODES, LENGTH = 6, 80
QUICK_COMPILE = {"xla_backend_optimization_level": 0}  # The same kernels, with less LLVM work.


class Whole(NamedTuple):
    """One episode as `labels=True` has it: position t describes token t + 1."""

    numbers: np.ndarray
    mask: np.ndarray
    ends: np.ndarray | None
    outcome: float
    cut: bool


class Laid(NamedTuple):
    """`numbers` says which token each position holds, and is 0 on padding and history."""

    layout: tb.Layout
    numbers: np.ndarray
    outcome: np.ndarray
    episodes: list[Whole]
    rng: np.random.Generator

    def table(self, draw):
        """A random entry for each token number."""
        return draw(self.episodes[-1].numbers[-1] + 1).astype(np.float32)

    def spread(self, table, junk=np.nan):
        return np.where(self.numbers > 0, table[self.numbers], junk).astype(table.dtype)

    def compare(self, got, of_episode, elsewhere=0, atol=1e-5):
        """`got` is what `of_episode` gives for each episode, and `elsewhere` off them."""
        table = np.zeros(self.episodes[-1].numbers[-1] + 1)
        for episode in self.episodes:
            table[episode.numbers] = of_episode(episode)
        assert_close(np.asarray(got, float), self.spread(table, elsewhere), atol)


def random_episode(rng, first_number, chains):
    """Its spans, and the role of each of its tokens."""
    roles = ["prompt", *rng.choice(["generated", "unfinished", "observation"], rng.integers(7))]
    spans, token_roles, ends = [], [], []
    for role in roles:
        size = int(rng.choice([1, 2, 3, 8]))
        if chains and spans and rng.random() < 0.35:
            spans.append(("context", {"number": np.zeros(rng.integers(1, 5), np.int32)}))
        numbers = first_number + len(token_roles) + np.arange(size, dtype=np.int32)
        spans.append((str(role), {"number": numbers}))
        token_roles += [role] * size
        ends += [False] * (size - 1) + [role == "generated"]
    return spans, np.isin(token_roles, ["generated", "unfinished"]), np.array(ends)


def lay_out(rng, placement, *, pack, chains, cuts, turns):
    episodes, wholes, number = [], [], 1
    for _ in range(EPISODES):
        spans, mask, ends = random_episode(rng, number, chains)
        mask, ends = np.append(mask[1:], False), np.append(ends[1:], False)
        cut = cuts and bool(rng.random() < 0.5)
        numbers = number + 1 + np.arange(len(mask))
        wholes.append(Whole(numbers, mask, ends if turns or cuts else None, rng.normal(), cut))
        episodes.append(spans)
        number = numbers[-1] + 1
    batch = tb.collate(
        episodes,
        per_episode={"outcome": np.float32([x.outcome for x in wholes])},
        truncated=[x.cut for x in wholes] if cuts else None,
        **dict(
            labels=True,
            chains=chains,
            pack=pack,
            length=LENGTH + {"one device": 3, "zigzag": 4}.get(placement, 0),
        ),
        **dict(rows=8 if pack else 44, segments=8 if pack else 1),
    )
    is_last_part = chains and batch["part_index"] == batch["part_count"] - 1
    for (row, slot), index in np.ndenumerate(batch["episode_index"]):
        if index >= 0 and (not chains or is_last_part[row, slot]):
            last = np.flatnonzero(batch["segment_ids"][row] == slot + 1)[-1]
            batch["number"][row, last] = wholes[index].numbers[-1]
    if wholes[0].ends is None:
        del batch["turn_ends"]

    options = dict(PLACEMENTS[placement] or {})
    if options.get("order") == "positions":
        order = rng.random(batch["number"].shape).argsort(-1)
        batch |= {
            name: np.take_along_axis(x, order, -1)
            for name, x in batch.items()
            if x.shape == order.shape
        }
    if "shape" in options:
        mesh = make_mesh(options.pop("shape"), explicit=placement == "explicit")
        batch, layout = tb.shard_batch(batch, mesh=mesh, **options)
    else:
        layout = tb.Layout.from_batch(batch, **options)
    return Laid(layout, np.asarray(batch["number"]), batch["outcome"], wholes, rng)


@functools.partial(jax.jit, static_argnames="clock", compiler_options=QUICK_COMPILE)
def estimates(layout, values, rewards, outcome, rates, clock):
    call = dict(clock=clock, rewards=rewards, outcome=outcome, **rates)
    return (
        tb.gae(values, layout, **call),
        tb.terminal_weights(layout, clock=clock, **rates),
        tb.critic_mask(layout, clock=clock),
        tb.summarize(values, layout, **call),
    )


def whole_estimate(episode, values, rewards, clock, rates):
    values, next_value = values[episode.numbers], None
    if episode.cut and episode.mask.any():
        next_value = values[np.flatnonzero(episode.mask)[-1] + 1 if clock == "all_token" else -1]
    rest = dict(outcome=episode.outcome, turn_ends=episode.ends, next_value=next_value, **rates)
    return oracle.gae(values, episode.mask, clock=clock, rewards=rewards[episode.numbers], **rest)


def check_estimates(laid, clock, kind):
    """Every function that takes a clock."""
    values, rewards = laid.table(laid.rng.random), laid.table(laid.rng.random) / 8
    rates = {"gamma": 0.9, "lambda_": tb.LengthAdaptive(0.75) if kind == "adaptive" else 0.8}
    given = rates
    if kind == "per position":
        rates = {name: laid.table(laid.rng.random) ** 0.1 for name in rates}
        given = {name: laid.spread(x) for name, x in rates.items()}
    on_mask = np.where(np.asarray(laid.layout.action_mask), laid.spread(rewards), 0)
    result, weights, nodes, summary = estimates(
        laid.layout, laid.spread(values), on_mask, laid.outcome, given, clock
    )

    def own(episode):
        return {n: x[episode.numbers] if isinstance(x, np.ndarray) else x for n, x in rates.items()}

    def estimate(episode):
        return whole_estimate(episode, values, rewards, clock, own(episode))

    def weight(x):
        return oracle.terminal_weights(x.mask, clock=clock, turn_ends=x.ends, **own(x))

    def is_node(x, clock=clock):
        found, _ = oracle.hops(range(len(x.mask)), x.mask, x.ends, clock)
        return np.isin(np.arange(len(x.mask)), found)

    laid.compare(result.advantages, lambda x: estimate(x)[0])
    laid.compare(result.targets, lambda x: estimate(x)[1])
    laid.compare(weights, weight)
    laid.compare(nodes, is_node)

    if active := [x for x in laid.episodes if x.mask.any()]:

        def explained(**changes):
            found = [whole_estimate(x, values, rewards, clock, own(x) | changes) for x in active]
            targets = np.concatenate(
                [u[is_node(x)] for x, (_, u) in zip(active, found, strict=True)]
            )
            errors = targets - np.concatenate([values[x.numbers][is_node(x)] for x in active])
            return 1 - errors.var() / targets.var() if targets.var() > 1e-12 else 0

        first = np.array([weight(x)[x.mask][0] for x in active])
        span = sum(is_node(x, "all_token").sum() for x in active)
        want = dict.fromkeys(summary, 0) | {
            "episodes": len(active),
            "turns_per_episode": np.mean(
                [len(oracle.groups(x.mask, x.ends, "turn")) for x in active]
            ),
            "observation_share": 1 - sum(x.mask.sum() for x in active) / span,
            "empty_rows": (~np.asarray(laid.layout.action_mask).any(-1)).sum(),
            "explained_variance": explained(),
            "explained_variance_of_returns": explained(lambda_=1.0),
            "first_turn_weight": first.mean(),
            "first_turn_log_weight": np.log(first).mean() if first.all() else -np.inf,
        }
        for name, x in summary.items():
            np.testing.assert_allclose(x, want[name], rtol=1e-4, atol=1e-5, err_msg=name)


POOLS = [("turn", "mean"), ("turn", "first"), ("episode", "sum"), ("episode", "last")]


@functools.partial(jax.jit, compiler_options=QUICK_COMPILE)
def pieces(layout, x, turn_ids, loss_mask):
    stale = dict(sampler_log_probs=x * 1.25, action_mask=layout, cap=1.0)
    return {
        "turn_index": tb.turn_index(layout),
        "find_turn_ends": tb.find_turn_ends(layout),
        "from_ids": tb.turn_ends_from_ids(turn_ids, layout),
        "move_rewards": tb.move_rewards(x, layout),
        "shift_values": tb.shift_values(x, layout=layout),
        "importance": tb.importance_weights(x, **stale, over="turn"),
        "pools": [tb.pool(x, layout, over=over, how=how) for over, how in POOLS],
        "means": [
            tb.loss_weights(loss_mask, mean=m, layout=layout) for m in ("episode", "episode_sum")
        ],
    }


def check_pieces(laid):
    """Every other function that takes a layout."""
    x, keep = laid.table(laid.rng.random), laid.table(laid.rng.random) < 0.7
    turns = np.full(len(x), -1, np.int32)
    for episode in laid.episodes:
        x[episode.numbers[-1]] = 0  # Only a layout without parts counts it as a position.
        for index, group in enumerate(oracle.groups(episode.mask, episode.ends, "turn")):
            turns[episode.numbers[group]] = index
    mask = np.asarray(laid.layout.action_mask)
    got = pieces(
        laid.layout, laid.spread(x, 9), laid.spread(turns, 7), mask & laid.spread(keep, False)
    )

    def last_tokens(episode, ends):
        found = [group[-1] for group in oracle.groups(episode.mask, ends, "turn")]
        return np.isin(np.arange(len(episode.mask)), found)

    def moved(episode):
        result, home = np.zeros(len(episode.mask)), None
        for t, generated in enumerate(episode.mask):
            home = t if generated else home
            result[t if home is None else home] += x[episode.numbers[t]]
        return result

    def importance(episode):
        log_ratio = oracle.pool(-x[episode.numbers] / 4, episode.mask, episode.ends, "turn", "sum")
        return np.exp(log_ratio) * episode.mask

    laid.compare(got["turn_index"], lambda e: turns[e.numbers], -1)
    laid.compare(got["find_turn_ends"], lambda e: last_tokens(e, None))
    laid.compare(got["from_ids"], lambda e: last_tokens(e, e.ends))
    laid.compare(got["move_rewards"], moved)
    laid.compare(got["importance"], importance)
    for pooled, options in zip(got["pools"], POOLS, strict=True):
        laid.compare(pooled, lambda e, o=options: oracle.pool(x[e.numbers], e.mask, e.ends, *o))

    kept = [(e.mask & keep[e.numbers]).sum() for e in laid.episodes]
    share = 1 / max(np.count_nonzero(kept), 1)
    laid.compare(got["means"][1], lambda e: share * (e.mask & keep[e.numbers]), atol=1e-7)
    laid.compare(
        got["means"][0],
        lambda e: share * (on := e.mask & keep[e.numbers]) / max(on.sum(), 1),
        atol=1e-7,
    )
    if laid.layout.part_count is None:
        laid.compare(got["shift_values"], lambda e: [0, *x[e.numbers[:-1]]])
