"""The importers for torch.export archives and torch modules."""
