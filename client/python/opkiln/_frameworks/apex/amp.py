"""apex.amp is not served. It exists because some libraries import it whenever apex imports."""

from typing import Any, NoReturn


def _refuse(*_arguments: Any, **_options: Any) -> NoReturn:
    raise RuntimeError(
        "apex.amp is not part of the apex that opkiln provides. Use torch.amp, or leave out --apex"
        " so that the script sees no apex."
    )


def _unchanged(function: Any) -> Any:
    return function


def _ignore(_module: Any, _name: str) -> None:
    pass


initialize = scale_loss = master_params = state_dict = load_state_dict = init = _refuse

# Libraries use these while they are imported. They have no effect before initialize().
half_function = float_function = promote_function = _unchanged
register_half_function = register_float_function = register_promote_function = _ignore
