"""Reads the `activation` and `switch` arguments of a sign switch."""

from typing import Any

from torch import nn

from monofast.network.activations import DEFAULTS, KINDS, NAME_OF_MODULE, Activation, activation_of

_USABLE = {
    name: activation
    for name, activation in DEFAULTS.items()
    if activation.kind.family is not None and activation.kind.flaw(*activation.settings) is None
}


def read_activation(argument: Any) -> Activation:
    """Returns the activation that a name or a torch module stands for.

    Raises:
        ValueError: If it is unknown, may decrease, or has no kernel.
    """
    activation: Activation | None
    flaw: str | None
    if isinstance(argument, Activation):
        name, activation = argument.name, argument
    elif isinstance(argument, str):
        if argument in _USABLE:
            return _USABLE[argument]
        name, activation = argument, DEFAULTS.get(argument.lower())
    elif isinstance(argument, nn.Module):
        name = type(argument).__name__
        activation = activation_of(argument) if type(argument) in NAME_OF_MODULE else None
    else:
        raise TypeError(
            f"activation must be a name such as 'relu' or a module such as nn.ReLU(), "
            f"got {argument!r}"
        )
    if activation is None:
        learns = name.lower() == "prelu"
        flaw = "can learn a negative slope" if learns else "is not known to be non-decreasing"
    else:
        kind = KINDS[activation.name]
        flaw = kind.flaw(*activation.settings)
        if flaw is None and kind.family is not None:
            return activation
    choices = f"Use one of {', '.join(_USABLE)}."
    if flaw is None:
        raise ValueError(f"A sign switch has no kernel for the activation {name!r}. {choices}")
    raise ValueError(
        f"The activation {name!r} {flaw}, so the layer would not be guaranteed monotone. {choices}"
    )


def read_side(switch: str, activation: Activation) -> str:
    """Returns which side is activated.

    The identity always gets "input", because `(W⁺x + b) − (W⁻x + b)` would cancel the bias.
    """
    if switch != "input" and switch != "output":
        raise ValueError(f"switch must be 'input' or 'output', got {switch!r}")
    return "input" if activation.is_identity() else switch
