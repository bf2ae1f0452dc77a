import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_specgen.runner.kv_pool import SPARE_SLOTS, KVPool, LayerShape

SHAPE = LayerShape(2, 4, 6, torch.float32, torch.device("cpu"), None)


@given(st.lists(st.dictionaries(st.integers(0, 4), st.none() | st.integers(1, 300)), max_size=12))
def test_every_sequence_keeps_its_keys_as_regions_grow_and_are_freed(steps):
    pool, lengths = KVPool(SHAPE, [0, 2]), {}
    for step in steps:
        for key in [key for key, more in step.items() if more is None]:
            pool.regions.pop(key, None)
            lengths.pop(key, None)
        new = {key: range(lengths.get(key, 0), lengths.get(key, 0) + more) for key, more in step.items() if more}
        pool.reserve({key: range(own.stop) for key, own in new.items()})
        for key, own in new.items():
            lengths[key] = own.stop
            for states in pool.view(key, own):
                states[:] = torch.arange(own.start, own.stop)[:, None] + 10_000 * key
        for key, length in lengths.items():
            assert all(
                (states == torch.arange(length)[:, None] + 10_000 * key).all()
                for states in pool.view(key, range(length))
            )


def test_the_slots_of_ended_sequences_are_used_again_and_are_cleared_first():
    pool = KVPool(SHAPE, [0])
    for key in range(200):
        pool.regions.pop(key - 3, None)
        pool.reserve({key: range(10 + key % 7)})
        for states in pool.view(key, pool.regions[key].positions):
            assert not states.any()
            states.fill_(torch.nan)
    assert pool.buffers[0].shape[3] < 7 * (SPARE_SLOTS + 17)
