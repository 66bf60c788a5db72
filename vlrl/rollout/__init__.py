"""Where completions come from: the engines, and the collector that feeds them to rewards."""
