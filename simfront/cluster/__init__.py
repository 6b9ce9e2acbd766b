"""Where it runs: accelerators, switches, cables and routes."""
