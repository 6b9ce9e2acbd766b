"""The timeline of an iteration, and the network under it."""
