"""The config: its schema, the combinations it refuses, and reading and writing it."""

from vlrl.config.files import dump_config, load_config
from vlrl.config.schema import Config

__all__ = ["Config", "dump_config", "load_config"]
