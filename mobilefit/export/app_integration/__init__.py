"""What an app developer gets with a model: embedded metadata, a sample, snippets and a file for MediaPipe."""
