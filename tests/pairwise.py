"""Few combinations of options, in which every pair of values still occurs."""

import random
from itertools import combinations, product

_CANDIDATES = 200  # tried for each combination that is kept


def pairwise(factors, bases=({},)):
    """Dictionaries with a value of each of `factors`, chosen greedily, the same on every run.

    Each extends one of `bases`, which must themselves hold every pair of their own factors' values.
    """
    rng = random.Random(0)

    def pairs(row):
        return set(combinations([(name, row[name]) for name in factors], 2))

    values = [[(name, value) for value in factors[name]] for name in factors]
    missing = {pair for one, other in combinations(values, 2) for pair in product(one, other)}
    rows = []
    while missing:
        drawn = (
            {name: rng.choice(factors[name]) for name in factors} | rng.choice(bases)
            for _ in range(_CANDIDATES)
        )
        row = max(drawn, key=lambda row: len(pairs(row) & missing))
        if pairs(row) & missing:
            rows.append(row)
            missing -= pairs(row)
    return rows
