"""Answers one line of JSON with another. An error ends the process, which leaves no broken GPU context behind."""

import importlib
import json
import sys

import torch

torch.set_flush_denormal(True)
replies, sys.stdout = sys.stdout, sys.stderr
for line in sys.stdin:
    request = json.loads(line)
    module, name = request["function"].split(".")
    torch.manual_seed(0)
    function = getattr(importlib.import_module(f"peers.{module}"), name)
    print(json.dumps(function(**request["arguments"])), file=replies, flush=True)
