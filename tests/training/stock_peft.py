"""Run as a script: what stock PEFT and transformers make of each folder in a list. It must not import Silotune."""

import json
import re
import sys
from pathlib import Path

import torch

# PEFT imports bitsandbytes, which would download a kernel.
sys.modules["kernels"] = None
results = []
for case in json.loads(Path(sys.argv[1]).read_text()):
    folder = Path(case["folder"])
    # The model card's own code, so that the card is tested too.
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    names = {"print": lambda value: results.append(value if isinstance(value, str) else value[0].tolist())}
    code = re.sub(r'"(adapter|model)"', lambda _, folder=folder: repr(str(folder)), code)
    for placeholder, text in case["texts"].items():
        code = code.replace(placeholder, text)
    with torch.no_grad():
        exec(re.sub(r"max_new_tokens=\d+", "max_new_tokens=12", code), names)

assert not any(name.startswith("silotune") for name in sys.modules)
Path(sys.argv[2]).write_text(json.dumps(results))
