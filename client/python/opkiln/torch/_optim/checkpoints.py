"""Lets torch.distributed.checkpoint load checkpoints that differ from the optimizer in our options.

It loads exactly the keys that the optimizer has, and fails if the checkpoint lacks one. It gives an
optimizer no say in that, so its default planner is extended.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

# A group has each of these keys only if the option is on. Some bring state of their own.
OPTIONAL = {"max_grad_norm": None, "master_weights": "master_param", "stochastic_rounding": "step"}


def extend_load_planner() -> None:
    module = sys.modules.get("torch.distributed.checkpoint.default_planner")
    if module is not None:
        _extend(module.DefaultLoadPlanner)


@functools.lru_cache(maxsize=None)
def _extend(planner_class: Any) -> None:
    original = planner_class.create_local_plan

    @functools.wraps(original)
    def create_local_plan(planner: Any) -> Any:
        if planner.flatten_state_dict:
            _match_keys(planner.state_dict, planner.mappings, planner.metadata.state_dict_metadata)
        return original(planner)

    planner_class.create_local_plan = create_local_plan


def _match_keys(wanted: dict[str, Any], paths: dict[str, Any], stored: dict[str, Any]) -> None:
    """The keys are flat ones, such as "optim.param_groups.0.lr" and "optim.state.bias.step"."""
    for rate in [key for key in wanted if key.endswith(".lr") and "param_groups." in key]:
        optimizer = rate.partition("param_groups.")[0]
        for option, state in OPTIONAL.items():
            key = rate[: -len("lr")] + option
            if key in stored and key not in wanted:
                *parents, last = paths[rate]
                wanted[key], paths[key] = None, (*parents, last[: -len("lr")] + option)
            elif key in wanted and key not in stored:
                # What is left out keeps its value. A master starts again from its parameter.
                del wanted[key]
                for other in wanted.keys() - stored.keys():
                    if other.startswith(f"{optimizer}state.") and other.endswith(f".{state}"):
                        del wanted[other]
