"""The only code that touches private PyTorch APIs or asks for its version. Each module lists the ones that it uses.

Module               Relies on                              Because PyTorch has no public way to
-------------------  -------------------------------------  -----------------------------------------------------
`aot`, `traced`      AOTAutograd's runtime and cache        compile a forward and keep its backward as a graph
`joint`              AOTAutograd's tracing                  trace a joint graph for some outputs and gradients
`inductor`           `compile_fx_inner`, CUDA graph trees   compile one backward graph, with donated inputs
`engine`             the autograd engine's state            learn what a running backward wants, keeps and reads
`shapes`, `graphs`   ShapeEnv, fake tensors, node metadata  compile a graph after Dynamo's guards are fixed
`operators`          schemas, Inductor's lowerings          tell what an operator aliases, draws and fuses with
`subclasses`         wrapper subclasses, functorch          take a vmapped or wrapped tangent apart
`residuals`          autograd nodes' saved tensors          cut a function where eager's autograd does
`settings`           configs and compile contexts           compile later under the settings of the first compile
`dynamo`             the frame being compiled, stances      name a region, relax a guard, and join Dynamo's logs
`reroute`            torch.compile's backend wrappers       change the backend of calls that others make
`compile_arguments`  the same wrappers                      check options before the first forward
`plain_keys`         `OptimizedModule`                      give a compiled module the plain one's `state_dict`
`stock`              the backend registry                   run stock when the rest has moved

Three undocumented members of a Function's `ctx` are used outside this package, on the hit path: `to_save`,
`next_functions` and `maybe_clear_saved_tensors`.
"""
