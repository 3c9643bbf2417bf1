"""The only code that touches private PyTorch APIs or asks for its version. Each module lists the ones that it uses.

Module               Relies on                              Because PyTorch has no public way to
-------------------  -------------------------------------  -----------------------------------------------------
`aot`, `traced`      AOTAutograd's runtime and cache        compile a forward and keep its backward as a graph
`forward`, `streams` AOTAutograd's autograd Function        run that forward inside another autograd node
`joint`              AOTAutograd's tracing                  trace a joint graph for some outputs and gradients
`inductor`           `compile_fx_inner`                     compile one backward graph, with donated inputs
`cudagraphs`         the manager of CUDA graph trees        end a step, or learn that its memory has been reused
`engine`             the autograd engine's state            learn what a running backward wants, keeps and reads
`thread_state`       autocast, modes, thread-local storage  read all of that state cheaply, or put it aside
`shapes`, `graphs`   ShapeEnv, fake tensors, node metadata  compile a graph after Dynamo's guards are fixed
`retrace`            `make_fx`, node metadata               move a graph with subgraphs into a new ShapeEnv
`operators`          schemas, Inductor's lowerings          tell what an operator aliases, draws and fuses with
`subclasses`, `vmap` wrapper subclasses, functorch          take a vmapped or wrapped tangent apart
`residuals`          autograd nodes' saved tensors          cut a function where eager's autograd does
`settings`           configs and compile contexts           compile later under the settings of the first compile
`dynamo`, `origins`  the frame being compiled               relax a guard, copy a graph, and name a region
`logs`               stances, `torch._logging`              log and forbid recompiles as Dynamo does
`reroute`            torch.compile's backend wrappers       change the backend of calls that others make
`compile_arguments`  the same wrappers                      check options before the first forward
`plain_keys`         `OptimizedModule`                      give a compiled module the plain one's `state_dict`
`stock`              the backend registry                   run stock when the rest has moved

Three undocumented members of a Function's `ctx` are used outside this package, on the hit path: `to_save`,
`next_functions` and `maybe_clear_saved_tensors`.
"""
