"""Selectors and their results for one device. kube-scheduler is asked about the same table."""

DRIVER = "gpu.example.com"
ATTRIBUTES = {
    "model": {"string": "NVIDIA H100"},
    "index": {"int": 3},
    "healthy": {"bool": True},
    "driverVersion": {"version": "550.54.15"},
    f"{DRIVER}/firmware": {"version": "1.0.0-rc.2+build5"},
    "resource.kubernetes.io/pcieRoot": {"string": "pci0000:00"},
}
CAPACITY = {"memory": "80Gi", "other.example.com/power": "1500m"}

_TRUE = r"""
device.driver == "gpu.example.com"
!device.allowMultipleAllocations
@A.healthy
@A.model == 'NVIDIA H100' && @A.index == 3
@A["model"] != "A100"
device.attributes[device.driver].index >= 3
device.attributes["resource.kubernetes.io"].pcieRoot.startsWith("pci")
@A.index in [1, 2, 3,]
"model" in @A && !("colour" in @A)
"gpu.example.com" in device.attributes && !("unknown.example.com" in device.attributes)
size(device.attributes) == 2 && @A.size() == 5
size(device.attributes["unknown.example.com"]) == 0
!has(device.attributes["unknown.example.com"].model)
!has(device.capacity["unknown.example.com"].memory)
has(device.attributes.unknown)
device.attributes[?"unknown.example.com"].hasValue()
has(@A.model) && !has(@A.colour)
true || @A.colour == "red"
@A.colour == "red" || true
@A.index == 3 ? true : @A.colour == "red"
@A.index == 3.0 && @A.index == 3u && @A.index < 3.5
@A.index != "3" && @A.healthy != 1
1 + 2 * 3 - 4 == 3 && (1 + 2) * 3 == 9 && 2 -1 == 1
-7 / 2 == -3 && -7 % 2 == -1 && 7u / 2u == 3u && 0x1F == 31
1.0 / 0.0 > 1e308 && .5 + 1.5 == 2.0
-9223372036854775808 < 9223372036854775807
"a" + "b" == "ab" && [1] + [2] == [1, 2] && "a" < "b" && false < true
"\x41\101\u0041\n" == "AAA\n" && r"\d" == "\\d" && '''it's''' == "it's" && size("é") == 1
size(b"é\xff") == 3 && string(b"abc") == "abc" && bytes("a") == b"a" && "" == ''
true // a comment
int("42") == 42 && int(2.9) == 2 && uint(2) == 2u && double("1.5") == 1.5 && bool("true")
string(@A.index) == "3" && string(true) == "true" && string(1.5) == "1.5" && string(2u) == "2"
type(@A.index) in [int] && type(@A.model) in [string] && type([]) in [list] && dyn(1) != null
{"a": 1, "b": 2}.b == 2 && {1: "x"}[1] == "x" && [5, 6][1] == 6 && {"a": [1]} == {"a": [1]}
@A.model.contains("H100") && @A.model.endsWith("100")
@A.model.matches("^NVIDIA [AH]\\d+$") && matches("abc", "b") && "É".matches("(?i)^\\pL$")
@A.model.find("[0-9]+") == "100" && "abc".find("[0-9]") == ""
"a1b22c333".findAll("[0-9]+") == ["1", "22", "333"] && "a1b2".findAll("([0-9])", 1) == ["1"]
"baac".findAll("a*") == ["", "aa", ""]
@A.model.lowerAscii() == "nvidia h100" && "éa".upperAscii() == "éA"
@A.model.split(" ")[1] == "H100" && "a,b,c".split(",", 2) == ["a", "b,c"] && "ab".split("") == ["a", "b"]
"a,b".split(",", 0) == [] && "abc".split("", 2) == ["a", "bc"]
"aaa".replace("a", "b") == "bbb" && "aaa".replace("a", "b", 2) == "bba"
"hello".substring(1, 3) == "el" && "hello".substring(5) == "" && "hello".charAt(1) == "e"
" a\t".trim() == "a"
["a", "b"].join("-") == "a-b" && ["a", "b"].join() == "ab"
"hello".indexOf("l") == 2 && "hello".indexOf("l", 3) == 3 && "hello".indexOf("x") == -1
"hello".lastIndexOf("l") == 3 && "hello".lastIndexOf("l", 2) == 2 && "hello".lastIndexOf("x") == -1
[1, 2, 3].all(x, x > 0) && [1, 2, 3].exists(x, x == @A.index) && [1, 2].exists_one(x, x > 1)
[0, 1].exists(x, 1 / x == 1)
[1, 2, 3].map(x, x * 2) == [2, 4, 6] && [1, 2, 3].map(x, x > 1, -x) == [-2, -3]
[1, 2, 3].filter(x, x % 2 == 1) == [1, 3]
@A.exists(name, name == "index") && device.attributes.all(domain, domain.contains("."))
{"a": 1}.all(k, v, k == "a" && v == 1) && [5, 6].existsOne(i, v, i == 1 && v == 6)
[5, 6].transformList(i, v, i + v) == [5, 7] && {"a": 1}.transformMap(k, v, v + 1) == {"a": 2}
[1, 2, 2].isSorted() && [1, 2].sum() == 3 && [2, 1].min() == 1 && [1, 2].max() == 2
[1, 2, 2].indexOf(2) == 1 && [1, 2, 2].lastIndexOf(2) == 2 && [1].indexOf(5) == -1
sets.contains([1, 2], [2]) && sets.equivalent([1, 1], [1]) && !sets.intersects([1], [2])
cel.bind(gpu, @A, gpu.healthy && gpu.index == 3)
cel.bind(x, 1, cel.bind(x, x + 1, x == 2) && x == 1)
cel.bind(unused, @A.colour, true)
@A.?colour.orValue("red") == "red" && @A.?index.orValue(0) == 3
@A[?"model"].hasValue() && !@A[?"colour"].hasValue() && ![1][?4].hasValue()
@A.?index.orValue(@A.colour) == 3
@A.?colour.or(@A.?index).value() == 3
!{"a": {"b": 1}}.?a.c.hasValue() && !{"a": {"b": 1}}.?z.b.hasValue()
@A.?index.optMap(i, i + 1) == optional.of(4) && !@A.?colour.optFlatMap(c, optional.of(c)).hasValue()
[?optional.none(), ?optional.of(1)] == [1] && !optional.ofNonZeroValue("").hasValue()
{?"a": optional.of(1), ?"b": optional.ofNonZeroValue(0)} == {"a": 1}
@C.memory == quantity("81920Mi") && !(@C.memory == quantity("80G"))
@C.memory.compareTo(quantity("40Gi")) == 1 && @C.memory.compareTo(quantity("80Gi")) == 0
@C.memory.isGreaterThan(quantity("80G")) && @C.memory.isLessThan(quantity("1Ti"))
@C.memory.add(quantity("1Gi")).sub(1) == quantity("86973087743")
@C.memory.isInteger() && @C.memory.asInteger() == 85899345920 && sign(@C.memory) == 1
!device.capacity["other.example.com"].power.isInteger()
device.capacity["other.example.com"].power.asApproximateFloat() == 1.5
isQuantity("1.5Gi") && isQuantity("1e3") && !isQuantity("1GB") && !isQuantity("")
@C.memory in [quantity("1"), quantity("81920Mi")]
@A.driverVersion == semver("550.54.15") && @A.driverVersion.isGreaterThan(semver("550.9.0"))
@A.driverVersion.major() == 550 && @A.driverVersion.minor() == 54 && @A.driverVersion.patch() == 15
@A.firmware == semver("1.0.0-rc.2") && @A.firmware.isLessThan(semver("1.0.0"))
@A.firmware.compareTo(semver("1.0.0-rc.10")) == -1 && semver("1.0.0-9").isLessThan(semver("1.0.0-a"))
semver("v01.2", true) == semver("1.2.0") && isSemver("v1", true) && !isSemver("1.2-rc", true)
isSemver("1.2.3") && !isSemver("1.2") && !isSemver("v1.2.3") && !isSemver("1.02.3")
@A.driverVersion != "550.54.15"
"""
_FALSE = r"""
device.driver == "nic.example.com"
@A.model == 100
@A.healthy == 1
@A.healthy in [1]
false && @A.colour == "red"
@A.colour == "red" && false
[0, 2].all(x, 2 / x == 2)
[1, 2].exists_one(x, x > 0)
@A.model.matches("^H100")
"aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa!".matches("^(a+)+$")
"550.54.15" == @A.driverVersion
@C.memory.isGreaterThan(quantity("80Gi"))
"""
# Each with a part of Moorage's message.
_ERRORS = r"""
@A.colour == "red" => no such key: "colour"
device.attributes["unknown.example.com"].model == "x" => no such key: "model"
@C.cores == quantity("1") => no such key: "cores"
true && @A.colour == "red" => no such key
@A.colour == "red" || false => no such key
cel.bind(used, @A.colour, used == "red") => no such key
@A.model => its result is a string, not a bool
@A.index && true => a condition is
@A.model > 3 => ">" does not apply to string and int
@A.index.startsWith("3") => "startsWith" does not apply to int and string
@A.index + 1.0 > 0.0 => "+" does not apply to int and double
@A.driverVersion == "550.54.15" => Write semver(...)
@A.driverVersion in ["550.54.15"] => Write semver(...)
@A.driverVersion > 5 => does not apply to semver and int
@A.model.isGreaterThan(semver("1.0.0")) => does not apply to string and semver
1 / (@A.index - 3) == 0 => divides by zero
9223372036854775807 + @A.index > 0 => overflowed
uint(@A.index) - 4u > 0u => overflowed
[1, 2][@A.index] == 1 => has no item 3
[0, 1].exists_one(x, 1 / x == 1) => divides by zero
int(@A.model) == 1 => int() cannot take "NVIDIA H100"
@A.model.substring(50) == "" => index 50 is outside
"a".matches(@A.model + "(") => not a regular expression
@A.?colour.value() == 1 => has none
quantity(@A.model) == @C.memory => not a quantity
semver(@A.model).major() == 1 => not a semantic version
device.capacity["other.example.com"].power.asInteger() == 1 => not an integer
"""


def expand(text):
    return text.replace("@A", f'device.attributes["{DRIVER}"]').replace("@C", f'device.capacity["{DRIVER}"]')


def _lines(text):
    return expand(text).strip().splitlines()


# True, False, or the words of an error.
CASES = {
    **dict.fromkeys(_lines(_TRUE), True),
    **dict.fromkeys(_lines(_FALSE), False),
    **dict(line.split(" => ") for line in _lines(_ERRORS)),
}
