import gc

import pytest

from hotlap.core import garbage


@pytest.mark.parametrize("on", [True, False])
def test_the_collector_is_left_as_it_was_found_even_after_an_error(on):
    (gc.enable if on else gc.disable)()
    try:
        with pytest.raises(ModuleNotFoundError):
            garbage.import_module("hotlap.absent")
        assert gc.isenabled() == on
        with garbage.uncollected():
            assert not gc.isenabled()
        assert gc.isenabled() == on
    finally:
        gc.enable()


def test_what_the_user_froze_stays_frozen():
    gc.freeze()
    try:
        garbage.import_module("hotlap.core.limits")
        assert gc.get_freeze_count() > 0
    finally:
        gc.unfreeze()
