"""`nodes` alone writes a node's Faults and its repair note. `breaker` stores a trip, and a reset."""
