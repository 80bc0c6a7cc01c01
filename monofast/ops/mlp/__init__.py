"""The ops on a ReLU MLP: its forward pass, its input partials, and the hinge on those."""
