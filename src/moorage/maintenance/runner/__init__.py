"""`moorage run-stage`: the agent inside a stage Job. It keeps NodeWright's contract with package images."""
