"""Which function serves a model, as far as a caller can tell."""

from moorage.api.v1alpha1.functions import Function, FunctionVersion
from moorage.api.v1alpha1.language_models import InferencePath, Llm
from moorage.errors import InputError, quoted, some
from moorage.functions.decisions.prompts import Prompt
from moorage.functions.gateway.auth import Authenticator, Caller
from moorage.functions.gateway.call import Call
from moorage.functions.gateway.problems import ProblemError
from moorage.functions.state import FunctionsState

SESSION = "x-multi-turn-session-id"
PATHS = tuple(InferencePath)


def serves(version: FunctionVersion, model: str) -> bool:
    """With no model, any version does."""
    llm = version.spec.llm
    return not model or (llm is not None and (model in llm.models or model in llm.names))


def unknown_model(model: str) -> ProblemError:
    return ProblemError(404, f"there is no model {quoted(model)} for this key", code="model_not_found")


def read_prompt(path: str, body: bytes, session: str) -> Prompt:
    try:
        prompt = Prompt(path, body, session)
    except InputError as error:
        raise ProblemError(400, str(error)) from None
    if not prompt.model:
        raise ProblemError(400, "the body's model is empty")
    return prompt


def check_path(llm: Llm, method: str, path: str) -> None:
    """An engine's other routes show other callers' prompts, or change what it serves."""
    allowed = llm.paths or PATHS
    if method != "POST" or path not in allowed:
        raise ProblemError(404, f"a language model takes only POST to {', '.join(allowed)}")


def prompt_of(call: Call) -> Prompt:
    """For a call that names its function."""
    assert call.version.spec.llm is not None
    check_path(call.version.spec.llm, call.method, call.path)
    prompt = read_prompt(call.path, call.body, call.headers.get(SESSION, ""))
    prompt.model = prompt.model.removeprefix(f"{call.function.id}/") or prompt.model
    return prompt


class Models:
    def __init__(self, state: FunctionsState, authenticator: Authenticator) -> None:
        self._state = state
        self._authenticator = authenticator
        self._by_name: dict[str, dict[str, FunctionVersion]] = {}
        """The deployed versions, by key."""
        self._found: dict[tuple[Caller, str], tuple[Function, str]] = {}
        """Until any function, version or team changes."""
        state.versions.subscribe(self._on_version)
        state.functions.subscribe(lambda old, new: self._found.clear())
        authenticator.teams.subscribe(lambda old, new: self._found.clear())

    def _on_version(self, old: FunctionVersion | None, new: FunctionVersion | None) -> None:
        self._found.clear()
        if old and old.spec.llm:
            for name in old.spec.llm.names:
                self._by_name.get(name, {}).pop(old.key, None)
                if not self._by_name.get(name):
                    self._by_name.pop(name, None)
        if new and new.spec.llm and new.deployment and not new.deployment.ending:
            for name in new.spec.llm.names:
                self._by_name.setdefault(name, {})[new.key] = new

    def find(self, caller: Caller, model: str) -> tuple[Function, str]:
        """The function, and the model's name there. `model` is a name, or FUNCTION-ID/NAME as in NVCF."""
        found = self._found.get((caller, model))
        if found is None:
            found = self._found[caller, model] = self._search(caller, model)
        return found

    def _search(self, caller: Caller, model: str) -> tuple[Function, str]:
        function_id, _, name = model.partition("/")
        for function in self._functions(caller, name):
            if function.id == function_id:
                return function, name
        found = self._nearest(caller, model)
        if len(found) > 1:
            keys = some(sorted(function.key for function in found))
            raise ProblemError(400, f"{keys} all serve {quoted(model)}. Send FUNCTION-ID/NAME as the model.")
        if not found:
            raise unknown_model(model)
        return found[0], model

    def visible(self, caller: Caller) -> dict[str, Function]:
        """By the shortest name that reaches each."""
        listed = {}
        for name in sorted(self._by_name):
            nearest = self._nearest(caller, name)
            for function in self._functions(caller, name):
                is_plain = len(nearest) == 1 and nearest[0] is function
                listed[name if is_plain else f"{function.id}/{name}"] = function
        return listed

    def _nearest(self, caller: Caller, name: str) -> list[Function]:
        """The key's own namespace comes before the rest of its team's."""
        found = self._functions(caller, name)
        return [function for function in found if function.metadata.namespace == caller.namespace] or found

    def _functions(self, caller: Caller, name: str) -> list[Function]:
        found = {}
        for version in self._by_name.get(name, {}).values():
            if self._authenticator.owns(caller, version.metadata.namespace):
                function = self._state.function_of(version)
                if function and self._authenticator.sees(caller, function):
                    found[function.key] = function
        return list(found.values())
