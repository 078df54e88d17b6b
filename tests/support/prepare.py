"""Compiles and fetches, once, what the tests' workers would otherwise each compile or wait for."""

import contextlib

from moorage.errors import MoorageError
from moorage.placement.engine.engine import warm_up
from moorage.sandbox.binaries import ensure_binaries
from tests.support import llama, nginx, postgres


def prepare():
    warm_up()
    ensure_binaries()
    nginx.programs()
    postgres.programs()
    llama.llama_server()
    for model in (llama.CHAT, llama.EMBEDDING):
        # The test that needs the model asks again, and decides whether a refusal skips or fails it.
        with contextlib.suppress(MoorageError):
            llama.model_file(model)


if __name__ == "__main__":
    prepare()
