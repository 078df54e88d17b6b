"""What `forked_command` imports once, ahead of all commands."""

import gc

import kubernetes.config  # noqa: F401
import typer  # noqa: F401

import tests.support.forked_command  # noqa: F401
from moorage.controller.components import all_components
from moorage.placement.engine.engine import warm_up

all_components()
warm_up()
gc.freeze()
