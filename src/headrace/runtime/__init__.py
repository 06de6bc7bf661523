"""From a Python call to a running kernel.

`jit`, `autotuner`, `driver` and `errors` are the modules that Triton has under those names. Behind them, each of these
packages rests on those below it:

    tuning      timing an autotuner's candidates, which workers compile at once
    kernels     one specialisation of a jit function: its code, from the disk cache or the compiler, and its variants
    launch      the generated functions that a call goes through, down to a GPU, the simulator or the interpreter
    arguments   what the compiler is told of each argument, and what is left to pass at each launch
    devices     NVIDIA's driver and AMD's runtime
"""
