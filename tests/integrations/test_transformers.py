import warnings

import pytest
import torch
import torch.distributed as dist
from frameworks import STALE_INT8, Regression, act_as_if_under_torchrun, examples

import bucketline
from hook.deferring import counting_deferred_steps, write_plan
from manual import run_sample
from prerequisites import needs_packages
from ranks import run_ranks

pytestmark = needs_packages("transformers", "accelerate")


def make_trainer(folder, use_cpu=True, **model):
    """It takes 6 steps of 2 batches."""
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        folder,
        max_steps=6,
        save_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        use_cpu=use_cpu,
        disable_tqdm=True,
    )
    return Trainer(args=arguments, train_dataset=examples(48), **model or {"model": Regression()})


def train(folder, options, resume=None, **arguments):
    """Returns the weights and the hook's state."""
    from bucketline.integrations.transformers import attach

    trainer = make_trainer(folder)
    vars(trainer.args).update(arguments)
    state = None if options is None else attach(trainer, **options)
    trainer.train(resume)
    if state is not None:
        with pytest.raises(ValueError, match="attached to this trainer already"):
            attach(trainer)
    with pytest.raises(TypeError, match=r"use bucketline\.attach\(ddp\)"):
        attach(trainer.model)
    with pytest.raises(TypeError, match=r"integrations\.transformers\.attach"):
        bucketline.attach(trainer)
    return trainer.model.state_dict(), state


def accelerated(with_hook, count=48, **options):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = Regression()
    loader = torch.utils.data.DataLoader(examples(count), 2)
    ddp, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.05), loader
    )
    state = bucketline.attach(ddp, **options) if with_hook else None
    for batch in loader:
        with accelerator.accumulate(ddp):
            accelerator.backward(ddp(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict(), state


def _accelerates_sample():
    model = Regression()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    names = run_sample("frameworks.md", "Accelerate", model=model, optimizer=optimizer)
    batch = torch.utils.data.default_collate(examples(2))
    names["accelerator"].backward(names["model"](**batch)["loss"])
    return names["state"]


def _a_new_model_for_each_run(folder):
    from bucketline.integrations.transformers import attach

    trainer = make_trainer(folder, model_init=lambda: Regression())
    state = attach(trainer, plan="wfbp")
    trainer.train()
    trainer.args.max_steps = 3
    trainer.create_accelerator_and_postprocess()  # as a hyperparameter search does
    trainer.train()
    assert bucketline.state_of(trainer.model_wrapped) is state
    assert (state.report().steps, state.report().collectives_per_step) == (3, 3)


def _deferring_updates(folder):
    plan = write_plan(Regression(), folder / f"plan {dist.get_rank()}.json", shares=(1,))
    options = {"overlap_forward": True, "plan": plan}
    runs = [
        lambda ours: train(folder / "late", options if ours else None, max_steps=20, save_steps=9),
        lambda ours: accelerated(ours, 160, **options),
    ]
    for run in runs:
        with counting_deferred_steps() as counts:
            actual, state = run(True)
        torch.testing.assert_close(actual, run(False)[0])
        assert sum(map(bool, counts)) >= 15, (counts, str(state.report()))


def _two_ranks(folder):
    # On several CPU ranks, early versions load their optimizer to "cpu:0", which torch refuses.
    torch.serialization.register_package(
        99, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
    )
    act_as_if_under_torchrun()
    actual, state = train(folder / "exact", {"plan": "wfbp"})
    torch.testing.assert_close(actual, train(folder / "stock", None)[0])
    assert (state.report().steps, state.report().collectives_per_step) == (6, 3)

    for codec in ("int8", None):
        options, run = {**STALE_INT8, "compression": codec}, folder / f"stale {codec}"
        unbroken, _ = train(run, options)
        dist.barrier()
        resumed, state = train(folder / "resumed", options, str(run / "checkpoint-4"))
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
        assert state.report().steps == 6
        assert len(list(run.glob("checkpoint-4/bucketline_*"))) == (2 if codec else 1)

    _deferring_updates(folder)
    _a_new_model_for_each_run(folder / "again")
    trainer = make_trainer(folder / "sample")
    assert run_sample("frameworks.md", "Transformers", trainer=trainer)["state"].report().steps == 6

    actual, state = accelerated(with_hook=True)
    torch.testing.assert_close(actual, accelerated(with_hook=False)[0])
    assert state.report().steps == 6
    assert _accelerates_sample().report().steps == 1


def test_trainer_and_accelerate_train_like_ddp_and_the_trainer_resumes(tmp_path):
    """One set of processes does it all, as importing Transformers takes seconds."""
    run_ranks(2, _two_ranks, tmp_path)


def _without_asking_for_cpus(folder):
    from accelerate import Accelerator

    from bucketline.integrations.transformers import attach

    act_as_if_under_torchrun()
    trainer = make_trainer(folder, use_cpu=False)
    attach(trainer)
    with pytest.raises(TypeError, match="on CPUs pass use_cpu=True"):
        trainer.train()
    with pytest.raises(TypeError, match="on CPUs pass cpu=True"):
        bucketline.attach(Accelerator().prepare(Regression()))


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU the frameworks do make DDP")
def test_ranks_that_would_each_train_alone_are_stopped(tmp_path):
    run_ranks(2, _without_asking_for_cpus, tmp_path)


def _alone(folder):
    dist.destroy_process_group()
    actual, state = train(folder, STALE_INT8)
    torch.testing.assert_close(actual, train(folder, None)[0], rtol=0, atol=0)
    assert "is idle" in str(state.report())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Bucketline")
        torch.testing.assert_close(accelerated(with_hook=True)[0], accelerated(with_hook=False)[0])
        assert "is idle" in str(_accelerates_sample().report())


def test_the_same_scripts_run_on_one_process(tmp_path):
    run_ranks(1, _alone, tmp_path)
