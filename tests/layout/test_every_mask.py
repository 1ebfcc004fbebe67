"""Every argument that takes a mask takes a `Layout`."""

import inspect

import jax
import numpy as np
import pytest

import tbgae_jax as tb
from tests.helpers.support import assert_close, make_mesh

pytestmark = pytest.mark.usefixtures("implementation")

TURNS = [("prompt", 1), ("generated", 2), ("tool", 1), ("generated", 1)]
BATCH = tb.collate([TURNS, TURNS[:2], TURNS], pack=True, length=8)
FIELDS = {name: BATCH[name] for name in ("segment_ids", "turn_ends")}
MASK, X = BATCH["action_mask"], np.random.default_rng(0).random((2, 8), np.float32)
ARGUMENTS = dict(clock="turn", gamma=0.9, lambda_=0.8, gammas=[0.9], lambdas=[0.8], beta=0.5)
ARGUMENTS |= dict(over="episode", how="mean", mean="episode", to_clock="all_token", to_gamma=1.0)
ARGUMENTS |= dict(mesh=make_mesh((2, 1)), next_row=np.full((2, 2), -1), last_value=1.0)
ARGUMENTS |= dict(turn_ids=BATCH["positions"] // 3, dones=BATCH["turn_ends"], axis_name=None)
ARGUMENTS |= dict(rewards=X * MASK, old_values=X / 2)


def parameters(name):
    function = getattr(tb, name)
    return inspect.signature(function).parameters if inspect.isfunction(function) else {}


TAKE_MASKS = {n for n in tb.__all__ if {"mask", "action_mask"} & {*parameters(n)}}
TESTED_ELSEWHERE = {"gradient_error", "group_advantages", "recommend_settings"}  # On every layout.


@pytest.mark.parametrize("name", sorted(TAKE_MASKS - TESTED_ELSEWHERE))
def test_a_layout_gives_what_its_fields_do(name):
    def arguments(name):
        required = {n: X for n, x in parameters(name).items() if x.default is x.empty}
        return required | {n: x for n, x in ARGUMENTS.items() if n in parameters(name)}

    mask = "mask" if "mask" in parameters(name) else "action_mask"
    got = getattr(tb, name)(**arguments(name) | {mask: tb.Layout(MASK, **FIELDS)})
    name = "gae" if name == "chained_gae" else name  # It has no keyword for packed rows.
    fields = {n: x for n, x in FIELDS.items() if n in parameters(name)}
    want = getattr(tb, name)(**arguments(name) | {mask: MASK} | fields)
    jax.tree.map(lambda x, y: assert_close(np.float32(x), np.float32(y), 1e-6), got, want)


@pytest.mark.parametrize("packed", [False, True])
def test_pmap_follows_parts_across_devices(packed):
    batch = tb.collate([[*TURNS, ("context", 2), *TURNS]] * 2, chains=True, length=8)
    if not packed:
        batch = {n: x[:, 0] if x.shape[1] == 1 else x for n, x in batch.items()}
        del batch["segment_ids"], batch["positions"]
    call = dict(clock="turn", gamma=0.5, lambda_=1.0, rewards=batch["turn_ends"])
    values, layout = np.zeros((4, 8)), tb.Layout.from_batch(batch)
    got = tb.pmap_gae(values, layout, devices=jax.devices("cpu")[:3], **call)
    assert got.targets[::2, 1].tolist() == [1.875] * 2


def test_a_field_in_two_places_is_refused():
    layout = tb.Layout(MASK, mesh=make_mesh((1, 2)), time_axis="time")
    call = dict(clock="turn", gamma=0.5, lambda_=1.0, outcome=1.0)
    with pytest.raises(ValueError, match="mesh beside a Layout"):
        tb.sharded_gae(X, layout, mesh=make_mesh((2, 1)), **call)
    with pytest.raises(ValueError, match="devices beside a Layout"):
        tb.pmap_gae(X, layout, devices=jax.devices(), **call)
    with pytest.raises(TypeError, match="lamda"):
        tb.pmap_gae(X, MASK, lamda=0.5, **call)
