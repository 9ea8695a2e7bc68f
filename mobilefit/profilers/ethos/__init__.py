"""Cycle and memory estimates for Arm's Ethos-U NPUs, from the Vela compiler."""
