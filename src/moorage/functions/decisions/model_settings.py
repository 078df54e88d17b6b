"""Which part of `llm` belongs to a version, and which to its Function. Pure."""

import msgspec

from moorage.api.v1alpha1.language_models import Llm


def llm_for_version(declared: Llm | None, own: Llm | None) -> Llm | None:
    """The Function's settings, with the version's own models and adapters, which only its engine knows."""
    if declared is None or own is None:
        return own
    return msgspec.structs.replace(declared, models=own.models, adapters=own.adapters)
