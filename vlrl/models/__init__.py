"""What differs by model family, and the packed forward pass that all families share."""
