"""CEL, as far as the device selectors of dynamic resource allocation use it.

Read `selectors` first. It has `syntax` parse the text, `reads` find which of a device's values matter, and
`evaluator` run the tree on the `facts` of one device. `functions` is the library, and `values` has the types.

This is an evaluator of our own because no library for Python can limit an expression's cost, so 300 bytes
could hold the scheduler for seconds. The CEL project's `cel-expr-python` also takes no value of a type of
ours, which quantities and versions are, and no map with a default, which an unknown domain needs.

Nothing here checks types before it runs: the API server has done so. Timestamps, durations, URLs, addresses
and `format` are left out, and a selector that calls a function that is missing is refused by its name.
"""

from moorage.api.cel.evaluator import Budget
from moorage.api.cel.facts import DeviceFacts
from moorage.api.cel.selectors import Selector, compile_selector
from moorage.api.cel.values import BudgetSpentError, SelectorError, Version

__all__ = [
    "Budget",
    "BudgetSpentError",
    "DeviceFacts",
    "Selector",
    "SelectorError",
    "Version",
    "compile_selector",
]
