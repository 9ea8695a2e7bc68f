"""Binary and multi-label classification: each output is compared with a threshold."""
