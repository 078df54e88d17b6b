"""A real control plane on loopback, with simulated nodes. No production module imports this."""
