"""The pipelines: one module for each command, and the stages that they share."""
