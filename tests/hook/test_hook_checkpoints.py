"""state_dict and load_state_dict."""

import io
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import bucketline
from hook.delivery.test_staleness import train_scaled
from hook.harness import Mlp, assert_identical, hooked, seeded, sgd, train, weights
from hook.models import ChannelsLast, Interleaved, loss_with_unused
from ranks import run_ranks

SAMPLE = Path(__file__).parent.parent / "samples" / "hook_state_v1.pt"
STALE = {"staleness": 1, "warmup_steps": 2}
STALE_INT8 = {**STALE, "compression": "int8"}

# The model, DDP's arguments, the hook's options, and the step before which training is broken off.
CASES = [
    (Mlp, {}, STALE, 1),
    (Mlp, {}, STALE, 2),
    (Mlp, {}, STALE_INT8, 3),
    (Mlp, {}, {"compression": "int8"}, 7),
    (Mlp, {}, {"compression": "int4"}, 5),
    (Interleaved, {"static_graph": True}, STALE_INT8, 7),
    (ChannelsLast, {"broadcast_buffers": False}, {**STALE, "compression": "bf16"}, 4),
    (Mlp, {"find_unused_parameters": True}, STALE_INT8, 6),
    (Mlp, {}, {**STALE_INT8, "grad_scaler": True}, 6),
]


def _run_case(make_model, ddp, options, steps, saved, way):
    scaler = torch.amp.GradScaler("cpu", 64.0, growth_interval=2, enabled="grad_scaler" in options)
    options = {**options, "grad_scaler": scaler, "deterministic": True}
    module = hooked(seeded(make_model), way, ddp, **options)
    optimizer = sgd(module)
    parts = (module, optimizer, scaler, bucketline.state_of(module))
    if saved is not None:
        for part, state in zip(
            parts, torch.load(io.BytesIO(saved), weights_only=True), strict=True
        ):
            part.load_state_dict(state)
    if scaler.is_enabled():
        train_scaled(module, scaler, steps, overflowing=(4, 7), optimizer=optimizer)
    elif "find_unused_parameters" in ddp:
        train(module, steps, loss_with_unused, optimizer)
    else:
        train(module, steps, optimizer=optimizer)
    file = io.BytesIO()
    torch.save([part.state_dict() for part in parts], file)
    return weights(module), file.getvalue()


def _unbroken_and_first_part():
    return [
        (_run_case(*case, range(10), None, "wrap")[0], _run_case(*case, range(at), None, "wrap")[1])
        for *case, at in CASES
    ]


def _second_part(earlier):
    for number, (*case, at) in enumerate(CASES):
        expected, saved = earlier[dist.get_rank()][number]
        way = ("wrap", "bare")[number % 2]
        assert_identical(_run_case(*case, range(at, 10), saved, way)[0], expected)


def test_resuming_in_new_processes_gives_the_bits_of_an_unbroken_run():
    run_ranks(3, _second_part, run_ranks(3, _unbroken_and_first_part))


def _rewind():
    ddp = hooked(seeded(Mlp), deterministic=True, **STALE_INT8)
    state, optimizer = bucketline.state_of(ddp), torch.optim.SGD(ddp.parameters(), lr=0.1)
    train(ddp, 4, optimizer=optimizer)
    saved = ({name: each.clone() for name, each in ddp.state_dict().items()}, state.state_dict())
    expected = train(ddp, range(4, 8), optimizer=optimizer)
    for _ in range(2):
        ddp.load_state_dict(saved[0])
        state.load_state_dict(saved[1])
        assert_identical(train(ddp, range(4, 8), optimizer=optimizer), expected)


def test_a_state_dict_is_a_copy_that_can_be_loaded_again_and_again():
    run_ranks(2, _rewind)


def _sample(version):
    saved = torch.load(SAMPLE.with_name(f"hook_state_v{version}.pt"), weights_only=True)
    ddp = hooked(seeded(Mlp), **STALE_INT8)
    state = bucketline.state_of(ddp)
    if dist.get_rank() == 0:
        state.load_state_dict(saved)
        assert_identical(state.state_dict()["residuals"], saved["residuals"])
    else:
        with pytest.warns(UserWarning, match="state of rank 0 of 2, so its error feedback starts"):
            state.load_state_dict(saved)
        assert state.state_dict()["residuals"] == {}
    assert_identical(state.state_dict()["offsets"], saved.get("offsets", {}))
    assert len(state.state_dict()["offsets"]) == (6 if version == 3 else 0)
    train(ddp, 1)
    assert_identical(
        {name: each.grad for name, each in ddp.module.named_parameters()}, saved["pending"]
    )
    assert state.report().steps == 5


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_state_saved_by_each_version_still_loads(version):
    """Each sample is rank 0's of 2, after 4 steps of Mlp with staleness and int8."""
    run_ranks(2, _sample, version)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "has version 4, and this Bucketline reads up to version 3"),
        ({"format": None}, "not from HookState.state_dict"),
        ({"version": 2, "whole": {}}, "no valid 'whole'"),
        ({"steps": -1}, r"damaged: .* >= 0 - at `\$.steps`"),
        ({"pending": {"first.bias": [0.0]}}, r"damaged: .*Tensor.*pending"),
        ({"pending_scale": 0.0}, r"damaged: .*pending_scale"),
    ],
)
def test_a_damaged_state_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        bucketline.HookState(**STALE).load_state_dict(torch.load(SAMPLE) | change)


def test_nothing_is_dropped_silently():
    with pytest.warns(UserWarning, match="dropped without error feedback"):
        bucketline.HookState(**STALE).load_state_dict(torch.load(SAMPLE))
    with pytest.raises(ValueError, match="needs staleness=1"):
        bucketline.HookState().load_state_dict(torch.load(SAMPLE))


def _misuse():
    saved = torch.load(SAMPLE) | {"residuals": {}}
    for model, message in (
        (Mlp(7), r"has the shape \(\d+.*\), not"),
        (ChannelsLast(), "ChannelsLast has no "),
    ):
        with pytest.raises(ValueError, match=message):
            bucketline.state_of(hooked(model, **STALE)).load_state_dict(saved)

    ddp = hooked(Mlp(), **STALE)
    if dist.get_rank() == 1:
        bucketline.state_of(ddp).load_state_dict(saved)
    # A rank can hear of another's giving up before it has compared for itself.
    with pytest.raises(bucketline.Error, match=r"rank 1 is at step 4 and others at step 0"):
        train(ddp, 1)


def test_another_models_state_and_loading_on_one_rank_only_are_errors():
    run_ranks(3, _misuse)
