"""Statistics that need only scores and labels. A run computes them, and the gate recomputes them."""
