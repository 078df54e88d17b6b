"""A compiled selector, and the results that it remembers."""

from collections.abc import Hashable, Set
from functools import lru_cache

from moorage.api.cel.evaluator import Budget, Evaluation
from moorage.api.cel.facts import DeviceFacts
from moorage.api.cel.functions import OVERLOADS
from moorage.api.cel.reads import names_read
from moorage.api.cel.syntax import Kind, Node, parse
from moorage.api.cel.values import TYPE_NAMES, BudgetSpentError, SelectorError, TypeName, type_name
from moorage.errors import quoted

LONGEST_BYTES = 10 * 1024
_RESULTS_KEPT = 256
_TYPES = {name: TypeName(name) for name in TYPE_NAMES.values()}


class Selector:
    """`reads` has the attributes and capacities that it can depend on, or is None if that cannot be told."""

    def __init__(self, expression: str) -> None:
        if len(expression.encode(errors="replace")) > LONGEST_BYTES:
            raise SelectorError("it is longer than 10 KiB")
        self.expression = expression
        self._tree = parse(expression)
        _check_names(self._tree, {"device", *_TYPES})
        self.reads = names_read(self._tree)
        # A string is the cause of a failure.
        self._results: dict[Hashable, bool | str] = {}

    def matches(self, facts: DeviceFacts, budget: Budget | None = None) -> bool:
        """Devices that agree in all that the selector reads cost one evaluation between them."""
        key = facts.key(self.reads)
        result = self._results.get(key)
        if result is None:
            result = self._evaluate(facts, budget)
            if len(self._results) >= _RESULTS_KEPT:
                del self._results[next(iter(self._results))]
            self._results[key] = result
        if isinstance(result, str):
            raise SelectorError(_message(self.expression, result))
        return result

    def _evaluate(self, facts: DeviceFacts, budget: Budget | None) -> bool | str:
        if budget is not None and budget.left <= 0:
            raise BudgetSpentError(_message(self.expression, "it costs too much over all the devices"))
        evaluation = Evaluation()
        try:
            value = evaluation.run(self._tree, {**_TYPES, "device": facts.variable})
        except SelectorError as error:
            return str(error)
        except RecursionError:
            return "it is nested too deeply"
        finally:
            if budget is not None:
                budget.left -= evaluation.cost
        return value if isinstance(value, bool) else f"its result is a {type_name(value)}, not a bool"


def compile_selector(expression: str) -> Selector:
    compiled = _compile(expression)
    if isinstance(compiled, str):
        raise SelectorError(_message(expression, compiled))
    return compiled


@lru_cache(maxsize=512)
def _compile(expression: str) -> Selector | str:
    """The selector or the cause of its refusal, so that a bad one is parsed only once too."""
    try:
        return Selector(expression)
    except SelectorError as error:
        return str(error)


def _message(expression: str, cause: str) -> str:
    return f"selector {quoted(expression)}: {cause}"


def _check_names(node: Node, variables: Set[str]) -> None:
    if node.kind is Kind.NAME and node.value not in variables:
        raise SelectorError(f"there is no variable {quoted(node.value)}")
    if node.kind is Kind.CALL and node.value not in OVERLOADS:
        raise SelectorError(f"Moorage does not know the function {quoted(node.value.lstrip('.'))}")
    inner = variables
    if node.kind is Kind.BIND:
        inner = variables | {node.value}
    if node.kind is Kind.MACRO:
        inner = variables | set(node.value[1])
    for index, child in enumerate(node.children):
        _check_names(child, inner if index else variables)
