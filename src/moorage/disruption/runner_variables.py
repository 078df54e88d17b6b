"""What the controller tells the runner through the environment."""

ATTEMPT_VARIABLE = "MOORAGE_INTERRUPT_ATTEMPT"
BOOT_VARIABLE = "MOORAGE_BOOT_ID"
OF_THE_HOST = ("HOME", "PATH")
"""A step gets the host's values of these, and not those of the runner's image."""
OWN_VARIABLE = "MOORAGE_PACKAGE_SETS"
"""Those among them that the package sets itself, with commas between. They stay as they are."""
