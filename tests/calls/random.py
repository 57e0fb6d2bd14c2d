"""Seeded random calls. Each is a function of its number alone, so one can be repeated by itself.

Ten in a row share a form (operator, width, dtypes, layouts and options), and so their kernels. They
differ in rows and values, and the last of the ten is made invalid.
"""

import numpy as np

from tests.calls.call import arrays_in, mapped
from tests.calls.makers import MAKERS, Draw

GROUP = 10
_WIDTHS = 1, 2, 7, 16, 33, 64, 100, 128, 257, 512, 768, 1000, 2049, 4096, 5120, 16384, 16385, 40000
_MOST_ELEMENTS = 1 << 17  # of a matrix, to keep the reference quick
_MISFIT = 2, 3, 1, 523, 29  # no other array goes with it


def is_valid(number):
    return number % GROUP != GROUP - 1


def random_call(number, widest=_WIDTHS[-1]):
    group = number // GROUP
    form, sizes = np.random.default_rng([0, group]), np.random.default_rng([1, number])
    name = list(MAKERS)[group % len(MAKERS)]
    cols = int(form.choice([width for width in _WIDTHS if width <= widest]))
    most = 200 if name.startswith("attention") else min(_MOST_ELEMENTS // cols, 700)
    rows = int(np.exp(sizes.uniform(0, np.log(most + 1)))) * (sizes.random() > 0.03)
    return MAKERS[name](Draw(int(rows), cols, number, form))


def spoiled(number, call, backend):
    """The call's arguments on the backend, with one fault."""
    rng, arguments = np.random.default_rng([2, number]), call.on(backend)
    holders = [name for name, value in call.arguments.items() if arrays_in(value)]
    options = [name for name in arguments if name not in holders]
    first = holders[0]
    faults = [
        {
            first: mapped(
                lambda a: backend.put(np.zeros(a.shape, "complex64")), call.arguments[first]
            )
        },
        {rng.choice(holders): [1.0]},
        *([{rng.choice(options): "nonsense"}] if options else []),
    ]
    if len(holders) > 1:
        other = call.arguments[holders[1]]
        faults.append({holders[1]: mapped(lambda a: backend.put(np.ones(_MISFIT, a.dtype)), other)})
        faults.append({holders[1]: other})  # left in NumPy
    return arguments | faults[rng.integers(len(faults))]
