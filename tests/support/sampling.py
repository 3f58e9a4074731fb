"""Cuts the tests into a quick sample for `make test`, and the rest for `make test-long`.

The sample has enough cases of each grid of parameters to use every value of every parameter, up
to a limit. It gives property tests fewer examples, and leaves out the tests that are marked `long`.
Of Vulkan it has only the device's own tests, since a software driver takes seconds for each shader.
"""

import collections
import itertools
import zlib

from hypothesis import is_hypothesis_test

MOST_CASES = 24


def _values(item):
    """The parameters' values in one case, by name and identity."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return {("test", 0), *((name, id(value)) for name, value in parameters.items())}


def _covering(cases):
    cases = sorted(cases, key=lambda item: zlib.crc32(item.nodeid.encode()))
    unseen = set().union(*map(_values, cases))
    while unseen:
        best = max(cases, key=lambda item: len(_values(item) & unseen))
        unseen -= _values(best)
        yield best


def quick_sample(items):
    grids = collections.defaultdict(list)
    for item in items:
        compiles = item.get_closest_marker("vulkan") and item.path.parent.name != "vulkan"
        if not (compiles or item.get_closest_marker("long")):
            grids[item.function].append(item)
    return {
        item for cases in grids.values() for item in itertools.islice(_covering(cases), MOST_CASES)
    }


def one_of_each_other(items, sample):
    """A case of each test that `sample` lacks, and another if it lacks that test on Vulkan."""
    grids = collections.defaultdict(list)
    for item in items:
        if not item.get_closest_marker("minutes"):
            grids[item.function, item.get_closest_marker("vulkan") is None].append(item)
    return {next(_covering(cases)) for cases in grids.values() if sample.isdisjoint(cases)}


def is_worth_repeating(item):
    """The long run has more examples for a property test, and may have another Vulkan driver."""
    return is_hypothesis_test(item.function) or item.get_closest_marker("vulkan") is not None
