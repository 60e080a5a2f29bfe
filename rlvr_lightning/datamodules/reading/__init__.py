"""Reading users' files as people save them."""

from rlvr_lightning.datamodules.reading.config import read_config
from rlvr_lightning.datamodules.reading.rows import read_rows
from rlvr_lightning.datamodules.reading.text import read_text

__all__ = ["read_config", "read_rows", "read_text"]
