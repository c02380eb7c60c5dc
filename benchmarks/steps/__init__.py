"""The cases of step.py. Each is a function from the data's folder to its ways, of which the first is the baseline."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
