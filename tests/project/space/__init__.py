import sys
from pathlib import Path

SPACE = Path(__file__).parents[3] / "examples" / "space"
sys.path.append(str(SPACE))  # the demo's files import each other by their bare names
