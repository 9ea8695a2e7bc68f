"""Hardware-aware architecture search, and the search for multimodal fusion architectures."""
