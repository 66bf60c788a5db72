"""How many bytes a rank needs for its weights, its optimizer and a pack's activations."""
