"""The route for models that the kernels cannot take: autograd, on the model itself."""
