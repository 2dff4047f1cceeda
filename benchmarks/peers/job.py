"""What every peer shares: `SCRIPT MODEL ROWS.jsonl OUT GROUP_SIZE`. Each writes symmetric int4 with its defaults."""

import json
import os
import sys
from pathlib import Path

# Everything is local. Import this module before the tool.
os.environ["HF_HUB_OFFLINE"] = "1"

MODEL, _ROWS, OUT = (str(Path(path).absolute()) for path in sys.argv[1:4])
GROUP_SIZE = int(sys.argv[4])
ROWS = [json.loads(line)["input_ids"] for line in Path(_ROWS).read_text(encoding="utf-8").splitlines()]
