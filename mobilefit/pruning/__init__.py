"""Channel pruning: sensitivity scores, NetAdapt, and least-squares reconstruction of the remaining weights."""
