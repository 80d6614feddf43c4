"""A loader under Accelerate, in one process."""

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.state import AcceleratorState, GradientState

import padcollate as pc
from tests.jobs.with_lightning import new_loader, stream_loader
from tests.oracles import flat


@pytest.fixture(autouse=True)
def fresh_state():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def prepared(**options):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    return accelerator, accelerator.prepare(new_loader(**options))


def seen(batches):
    return [(batch["id"].tolist(), batch["noise"].tolist()) for batch in batches]


@pytest.mark.parametrize("skips", [False, True])
def test_save_state_resumes_at_every_step_also_of_a_resumed_epoch(tmp_path, skips):
    accelerator, loader = prepared()
    accelerator.save_state(tmp_path)
    whole = seen(loader) + seen(loader)
    steps, given = len(loader), []
    while len(given) < len(whole):
        accelerator, loader = prepared()
        accelerator.load_state(tmp_path)
        batches = skip_first_batches(loader, len(given) % steps) if skips else loader
        for number, batch in enumerate(batches, 1):
            given += seen([batch])
            assert accelerator.gradient_state.end_of_dataloader == (len(given) % steps == 0)
            accelerator.save_state(tmp_path)
            if number == 3:
                break
    assert given == whole


@pytest.mark.parametrize("workers", [0, 1])
def test_skip_first_batches_with_no_state_counts_from_the_epochs_start(workers):
    _, loader = prepared(num_workers=workers)
    epochs = [seen(loader) for _ in range(3)]
    rest = skip_first_batches(loader, 5)
    rest.set_epoch(1)
    assert (len(rest), seen(rest), seen(loader)) == (len(loader) - 5, epochs[1][5:], epochs[2])


def test_skipping_a_whole_epoch_after_its_last_batch_skips_nothing_of_the_next():
    _, loader = prepared()
    *_, state = (loader.state_dict() for _ in loader)
    following = seen(loader)
    loader.load_state_dict(state)
    assert (seen(skip_first_batches(loader, len(loader))), seen(loader)) == ([], following)


def test_skipping_with_a_smaller_capacity_gives_each_sample_once(tmp_path):
    accelerator, loader = prepared(budget=None, capacity=80)
    before = seen(batch for _, batch in zip(range(5), loader))
    accelerator.save_state(tmp_path)
    accelerator, loader = prepared(budget=None, capacity=40)
    accelerator.load_state(tmp_path)
    after = seen(accelerator.skip_first_batches(loader, 5))
    assert sorted(flat(ids for ids, _ in before + after)) == list(range(91))


def test_gradients_are_synced_at_the_last_batch_whatever_is_read_in_between():
    accelerator, loader = prepared()
    held_out, synced = accelerator.prepare(new_loader(shuffle=False)), []
    for _ in loader:
        next(iter(loader))
        assert len(seen(held_out)) == len(held_out)
        with accelerator.accumulate():
            synced.append(accelerator.sync_gradients)
    assert len(loader) % 4
    assert synced == [n % 4 == 0 or n == len(loader) for n in range(1, len(loader) + 1)]


def test_an_evaluation_that_was_left_early_is_whole_after_a_resume(tmp_path):
    accelerator, held_out = prepared(shuffle=False)
    seen(batch for _, batch in zip(range(3), held_out))
    accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    assert len(seen(held_out)) == len(held_out)


@pytest.mark.parametrize(("places", "device"), [(None, "meta"), (False, "cpu")])
def test_batches_are_on_the_accelerators_device(monkeypatch, places, device):
    accelerator = Accelerator(cpu=True)
    monkeypatch.setattr(Accelerator, "device", torch.device("meta"))
    loader = accelerator.prepare_data_loader(new_loader(), device_placement=places)
    for batches in (loader, skip_first_batches(loader, 2)):
        batch = next(iter(batches))
        assert type(batch["x"]).side == "left"
        assert batch["x"].data.device.type == batch["id"].device.type == device


def test_a_loss_repeated_to_the_batch_size_is_cut_to_the_last_batch():
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(pc.make_loader(range(37), batch_size=8))
    assert sum(len(accelerator.gather_for_metrics(torch.ones(8))) for _ in loader) == 37


def test_only_prepare_prepares():
    accelerator, loader = Accelerator(cpu=True), new_loader()
    assert not loader._is_accelerate_prepared and loader.__class__ is pc.Loader
    assert accelerator.prepare(loader) is loader and loader._is_accelerate_prepared
    with pytest.raises(ValueError, match="prepared by Accelerate"):
        pc.prefetch(loader, "cpu")


@pytest.mark.parametrize("option", ["split_batches", "dispatch_batches"])
def test_cutting_batches_up_is_refused(option):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**{option: True}))
    with pytest.raises(ValueError, match=f"{option}=True would cut"):
        accelerator.prepare(new_loader())


def test_skipping_that_cannot_be_taken_over_is_refused_after_a_state(monkeypatch):
    loader = new_loader()
    loader.load_state_dict(loader.state_dict())
    monkeypatch.setattr("padcollate.frameworks.accelerate.take_over_skipping", lambda *_: True)
    with pytest.raises(ValueError, match="Loop over the loader itself"):
        list(skip_first_batches(loader, 2))


def prepared_stream(**options):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    return accelerator, accelerator.prepare(stream_loader(**options))


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_stream_resumes_at_every_step_and_its_last_batch_ends_an_accumulation(
    tmp_path, drop_last
):
    accelerator, loader = prepared_stream(drop_last=drop_last)
    accelerator.save_state(tmp_path)
    first, second = seen(loader), seen(loader)
    given, synced = [], []
    while len(given) < len(first + second):
        accelerator, loader = prepared_stream(drop_last=drop_last)
        accelerator.load_state(tmp_path)
        for batch in loader:
            with accelerator.accumulate():
                given += seen([batch])
                synced.append(accelerator.sync_gradients)
            accelerator.save_state(tmp_path)
            break
    assert given == first + second
    assert len(first) % 4
    assert synced[: len(first)] == [n % 4 == 3 for n in range(len(first) - 1)] + [True]


def test_skipping_a_streams_batches_is_refused():
    with pytest.raises(ValueError, match="Loop over the loader itself"):
        skip_first_batches(prepared_stream()[1], 3)
