"""The one source of choices that drawing sees, so that a seed or a shrinker can drive it."""

import abc
import collections
import random


class Choices(abc.ABC):
    """The first option of each choice is the simplest one.

    A choice is known by its name and by how often that name has come up. Changing one choice thus
    leaves the meaning of the others alone, which is what makes shrinking quick.
    """

    def __init__(self):
        self.made = {}
        self._uses = collections.Counter()

    @abc.abstractmethod
    def _decide(self, key, weights):
        """The index of an option."""

    def weighted(self, name, weights):
        """One key of `weights`. A weight of zero rules an option out."""
        options = [option for option, weight in weights.items() if weight]
        key = name, self._uses[name]
        self._uses[name] += 1
        self.made[key] = self._decide(key, [weights[option] for option in options])
        return options[self.made[key]]

    def one_of(self, name, options):
        return self.weighted(name, dict.fromkeys(options, 1))

    def between(self, name, low, high):
        return self.one_of(name, range(low, high + 1))

    def percent(self, name, share):
        return self.weighted(name, {False: 100 - share, True: share})


class Seeded(Choices):
    def __init__(self, seed):
        super().__init__()
        self._rng = random.Random(seed)

    def _decide(self, key, weights):
        return self._rng.choices(range(len(weights)), weights)[0]


class Replayed(Choices):
    """Follows the `made` of an earlier drawing, and takes the simplest option where it has none."""

    def __init__(self, script):
        super().__init__()
        self._script = script

    def _decide(self, key, weights):
        return min(self._script.get(key, 0), len(weights) - 1)
