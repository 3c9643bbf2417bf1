"""The only code that uses private PyTorch APIs or asks for its version. Each module lists the ones that it uses.

The lists leave out `torch.utils._pytree`, which is used throughout.
One undocumented attribute is set outside this package, to save a call at every step: a Function's `ctx.to_save`.
"""
