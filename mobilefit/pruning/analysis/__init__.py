"""Per-layer channel statistics on real images, for `inspect --data`."""
