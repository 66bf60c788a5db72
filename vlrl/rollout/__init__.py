"""Where completions come from: the sources of groups, and the collector that takes each from an engine to rewards."""
