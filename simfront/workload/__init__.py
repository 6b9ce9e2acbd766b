"""What runs: jobs and traces, and the programs that both become."""
