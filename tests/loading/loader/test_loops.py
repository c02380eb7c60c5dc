"""Where a new loop over a loader begins."""

from itertools import islice

import pytest
from lengths import loader, numbers, prepared

import plait


@pytest.fixture
def data(tmp_path):
    return prepared(tmp_path, 40)


def as_mix(data):
    return plait.mix({"a": data, "b": data.select([0, 1, 2])}, separate=True)


@pytest.mark.parametrize("view", [lambda data: data, as_mix])
@pytest.mark.parametrize("options", [{}, {"prefetch": 2}, {"rank": 1, "world_size": 2}])
def test_loops_of_a_few_steps_each_go_through_the_epochs(data, view, options):
    whole, stretches = (loader(view(data), batch_size=3, **options) for _ in range(2))
    expected = numbers(whole) + numbers(whole)
    seen = [batch for _ in range(20) for batch in numbers(islice(stretches, 3))]
    assert seen[: len(expected)] == expected


def test_a_look_at_one_batch_uses_none_up_and_neither_does_a_loop_in_order(data):
    shuffled, in_order = loader(data, batch_size=4), loader(data, batch_size=4, shuffle=False)
    epoch = numbers(loader(data, batch_size=4))
    assert [numbers(islice(shuffled, steps)) for steps in (1, 2, 1, 2)] == [
        epoch[:1],
        epoch[:2],
        epoch[2:3],
        epoch[2:4],
    ]
    assert numbers(islice(in_order, 3)) == numbers(islice(in_order, 3)) == [[*range(n, n + 4)] for n in (0, 4, 8)]


def test_set_epoch_starts_afresh_or_at_the_restored_position(data):
    batching, epoch = loader(data, batch_size=4), numbers(loader(data, batch_size=4))
    list(islice(batching, 3))
    state = batching.state_dict()
    batching.set_epoch(0)
    assert numbers(islice(batching, 5)) == epoch[:5]
    batching.load_state_dict(state)
    list(islice(batching, 2))
    batching.set_epoch(0)
    assert numbers(batching) == epoch[3:]


def test_an_epoch_is_not_ended_at_the_length_of_an_earlier_one(data):
    def run(steps_of):
        batching = loader(data, max_tokens=300, group_by_length=False)
        first_length = len(batching)
        for epoch in range(12):
            batching.set_epoch(epoch)
            yield len(list(islice(batching, steps_of(batching, first_length))))

    assert len(set(run(lambda batching, _: len(batching)))) > 1
    assert set(run(lambda *_: 3)) == {3}
    with pytest.raises(plait.Error, match=r"records were lost.*reload_dataloaders_every_n_epochs"):
        list(run(lambda _, first_length: first_length))
