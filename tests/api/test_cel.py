import contextlib
import random
import re
import subprocess
import sys

import pytest

from moorage.api.cel import Budget, BudgetSpentError, DeviceFacts, SelectorError, Version, compile_selector
from tests.support.selector_cases import ATTRIBUTES, CAPACITY, CASES, DRIVER, expand


def facts(**changed):
    attributes = {
        name: Version(value) if kind == "version" else value
        for name, typed in ATTRIBUTES.items()
        for kind, value in typed.items()
    }
    return DeviceFacts(DRIVER, attributes | changed, CAPACITY, False)


@pytest.mark.parametrize(("expression", "expected"), CASES.items())
def test_a_selector_gives_its_result_or_names_its_error(expression, expected):
    selector = compile_selector(expression)

    if isinstance(expected, bool):
        assert selector.matches(facts()) is expected
    else:
        with pytest.raises(SelectorError, match=re.escape(expected)):
            selector.matches(facts())


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("true" + " " * 10_237, "longer than 10 KiB"),
        (f'"{"é" * 5200}" == ""', "longer than 10 KiB"),
        ("", "not valid CEL"),
        ("device.driver = 'a'", "not valid CEL at line 1, near \"= 'a'\""),
        ("node.name == 'a'", 'no variable "node"'),
        ("[1].all(x, true) && x == 1", 'no variable "x"'),
        ("duration('1s') > duration('0s')", 'does not know the function "duration"'),
        ("has(device)", "has() takes one field"),
        ("[1].all(1, true)", "must be a simple name"),
        (r"'\q' == ''", "invalid escape"),
        (r"'\ud800' == ''", "invalid escape"),
        ("9" * 5000 + " > 1", "too large"),
        ("!" * 5000 + "true", "nested more than 100 levels"),
        ("[" * 5000 + "]" * 5000, "nested more than 100 levels"),
    ],
    ids=lambda text: text[:30],
)
def test_a_selector_that_cannot_run_is_refused_with_the_cause(expression, cause):
    with pytest.raises(SelectorError, match=re.escape(cause)):
        compile_selector(expression)


def doubled(start, step, last):
    return f"cel.bind(a, {start}, " + f"cel.bind(a, {step}, " * 40 + last + ")" * 41


FIFTY = list(range(50))
COSTLY = {
    "loops": f"{FIFTY}.all(a, {FIFTY}.all(b, {FIFTY}.all(c, true)))",
    "behind or": f"{FIFTY}.all(a, {FIFTY}.all(b, {FIFTY}.all(c, true))) || true",
    "errors": f"{FIFTY}.all(a, {FIFTY}.all(b, {FIFTY}.all(c, device.x)))",
    "strings": doubled("'x'", "a + a", "a == a"),
    "shared lists": doubled("[1]", "[a, a]", "a == a"),
    "replace": doubled("'xx'", "a.replace('x', a)", "a == a"),
    "large patterns": f"{FIFTY}.exists(a, 'x'.matches('[a-z]{{1000}}' + string(a)))",
    "bad patterns": f"{FIFTY}.exists(a, 'x'.matches('(' + string(a)))",
    "unicode classes": "'x'.matches(r'(?i)" + r"\pL" * 3000 + "')",
}


@pytest.mark.parametrize("name", COSTLY)
def test_a_costly_selector_is_stopped(name):
    with pytest.raises(SelectorError, match="costs more than 10,000 steps"):
        compile_selector(COSTLY[name]).matches(facts())


def test_the_longest_lists_of_cards_are_within_the_limits():
    uuids = [f"GPU-{number:036}" for number in range(230)]
    listed = expand(f"@A.uuid in {uuids}")
    chained = expand("cel.bind(a, @A, " + " || ".join(f"a.uuid == '{uuid}'" for uuid in uuids[60:]) + ")")

    assert compile_selector(listed).matches(facts(uuid=uuids[-1]))
    assert compile_selector(chained).matches(facts(uuid=uuids[-1]))


@pytest.mark.parametrize(
    ("expression", "names"),
    [
        ("device.driver == 'a' && device.allowMultipleAllocations", set()),
        ("@A.model == 'a' && @C['memory'].isInteger()", {f"{DRIVER}/model", f"{DRIVER}/memory"}),
        ("has(@A.a) || 'b' in @A || @A.?c.hasValue()", {f"{DRIVER}/{name}" for name in "abc"}),
        ("cel.bind(gpu, @A, gpu.index == 1)", {f"{DRIVER}/index"}),
        ("cel.bind(gpu, @A, [{'a': 1}].all(gpu, gpu.a == 1))", set()),
        ("device.attributes[device.driver].index == 1", {"index"}),
        ("size(@A) == 1", None),
        ("@A.exists(name, name == 'a')", None),
        ("@A[@A.model] == 1", None),
        ("'a.com' in device.attributes", None),
        ("[device].all(d, d.driver == 'a')", None),
    ],
)
def test_a_selector_knows_what_it_reads(expression, names):
    assert compile_selector(expand(expression)).reads == names


def test_devices_that_differ_only_in_what_is_not_read_cost_one_evaluation():
    selector = compile_selector(expand("@A.index > -17"))
    budget = Budget(1)

    assert all(selector.matches(facts(uuid=str(number)), budget) for number in range(100))
    with pytest.raises(BudgetSpentError):
        selector.matches(facts(index=-20), budget)
    assert not selector.matches(facts(index=-20))


@pytest.mark.parametrize(
    "expression", ["@A.index == 1", "@A.exists(name, @A[name] != true && name == 'index')"]
)
def test_a_remembered_result_does_not_take_true_for_one(expression):
    selector = compile_selector(expand(expression))

    assert selector.matches(facts(index=1))
    assert not selector.matches(facts(index=True))


PIECES = sorted({piece for case in CASES for piece in re.findall(r"""\w+|"[^"]*"|[^\w\s]+""", case)})


def test_a_damaged_selector_raises_nothing_but_selector_errors():
    chance = random.Random(0)
    for expression in list(CASES) * 4:
        word = chance.choice(list(re.finditer(r'\w+|"[^"]*"', expression)))
        damaged = expression[: word.start()] + chance.choice(PIECES) + expression[word.end() :]

        with contextlib.suppress(SelectorError):
            assert compile_selector(damaged).matches(facts()) in (True, False)


def test_importing_the_package_loads_no_parser():
    code = "import sys, moorage.api.cel; sys.exit('lark' in sys.modules or 're2' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
