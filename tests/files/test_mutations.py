import random

import pytest

from lightning_devguard.files.manifest import CheckpointError
from tests.files.mutations import check_readers, mutated, pickle_of, sound_files, with_pickle


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["portable", "objects", "whole model", "safetensors", "pre-zip"])
def test_a_spoiled_file_is_read_or_refused_and_never_crashes_a_reader(name):
    data, chance = sound_files()[name], random.Random(name)
    assert not isinstance(check_readers(data), CheckpointError)
    spoiled = [mutated(data, chance) for _ in range(30)]
    if data.startswith(b"PK"):
        spoiled += [with_pickle(data, mutated(pickle_of(data), chance)) for _ in range(40)]
    refused = [isinstance(check_readers(each), CheckpointError) for each in spoiled]
    assert 0 < sum(refused) < len(refused)
