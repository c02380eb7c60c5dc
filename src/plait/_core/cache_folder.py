"""Where plait keeps what it could make again."""

from __future__ import annotations

import os
from pathlib import Path


def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("PLAIT_CACHE") or platformdirs.user_cache_dir("plait")).expanduser().absolute()
