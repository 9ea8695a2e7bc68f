"""Infrastructure for long runs: a step cache to resume from, local or Ray workers, and deadlines."""
