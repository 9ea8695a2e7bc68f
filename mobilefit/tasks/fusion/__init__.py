"""Classification with one input per modality."""
