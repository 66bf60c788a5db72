"""Where each part runs, in this process or in Ray actors, and how weights get from the trainer to the engines."""
