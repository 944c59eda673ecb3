"""The compiled twins of `zmqvec/isolation/swapping.py` do what the Python functions do."""

import collections
import gc
import importlib
import importlib.util
import random
import types

import numpy as np
import pytest

from tests.support.tools import need_module
from zmqvec import compiled


@pytest.fixture(params=["python", "compiled"])
def swapping(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(compiled, "compiled_module", lambda: None)
    else:
        need_module("zmqvec.envs._compiled_loop")
    spec = importlib.util.find_spec("zmqvec.isolation.swapping")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert isinstance(module.unchanged, types.FunctionType) == (request.param == "python")
    return module


CHANGES = {
    "an equal value": lambda state: state.first.__setitem__(0, 1.0),
    "an item that moves to the next list": lambda state: state.second.insert(0, state.first.pop()),
    "the last item": lambda state: state.queue.pop(),
    "a key": lambda state: state.mapping.__setitem__("b", state.mapping.pop("a")),
    "the last key": lambda state: state.mapping.clear(),
    "a member": lambda state: state.members.add(4),
    "a cell": lambda state: setattr(state.cell, "cell_contents", 2),
    "the sign of a zero": lambda state: state.array.__setitem__(2, -0.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_change_shows(swapping, change):
    state = types.SimpleNamespace(first=[1, 2], second=[3], mapping={"a": np.zeros(2)}, members={3})
    state.cell, state.queue = types.CellType(1), collections.deque([np.nan])
    holders, state.array = [*vars(state).values()], np.zeros(3)
    marks = swapping.Marks.of(holders, [state.mapping], [state.array.view(np.uint8).data])
    assert swapping.unchanged(marks) and swapping.unchanged(marks)
    CHANGES[change](state)
    assert not swapping.unchanged(marks) and not swapping.unchanged(marks)


@pytest.mark.parametrize(
    "kind", [list, dict, set, collections.deque, collections.OrderedDict, collections.Counter]
)
def test_contents_are_swapped_whatever_is_done_to_them_in_between(swapping, kind):
    rng, live, shadow, models = random.Random(0), kind(), kind(), [kind(), kind()]
    for _ in range(500):
        key, removes = rng.choice([rng.randrange(50), str(rng.randrange(50))]), rng.random() < 0.3
        for each in (live, models[0]):
            if isinstance(each, dict):
                each.pop(key, None) if removes else each.__setitem__(key, [key])
            elif removes and key in each:
                each.remove(key)
            else:
                (each.add if kind is set else each.append)(key)
        swapping.swap_contents(live, shadow)
        models.reverse()
        assert [live, shadow] == models and (kind is set or [*live] == [*models[0]])
    gc.collect()


def test_the_attributes_of_an_object_are_swapped(swapping):
    class Thing:
        def __init__(self):
            self.gold = 1

    thing, shadow = Thing(), {"silver": 2}
    swapping.swap_contents(vars(thing), shadow)
    assert (thing.silver, hasattr(thing, "gold"), shadow, Thing().gold) == (2, False, {"gold": 1}, 1)


@pytest.mark.parametrize("at", [0, -1])
def test_memory_is_saved_when_either_end_has_changed_and_loaded_whole(swapping, at):
    live, saved, loaded = bytearray(99), bytearray(99), bytearray(range(99))
    live[at] = live[50] = 7
    before = bytes(live)
    swapping.switch_memory(*((memoryview(each),) for each in (live, saved, loaded)))
    assert (saved, live) == (before, loaded)
    with pytest.raises(ValueError):
        swapping.switch_memory((memoryview(live),), None, (memoryview(b"abcd"),))
