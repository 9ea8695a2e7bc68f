"""Importers from other frameworks' model formats to the op graph. None executes code stored in a file."""
