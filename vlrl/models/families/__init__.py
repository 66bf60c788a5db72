"""One file per model family. `load_family` finds them, so a new family is one new file."""
