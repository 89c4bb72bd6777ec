"""The environment variables of every process that Feedline starts to run a pipeline's code."""

_THREADED_LIBRARIES = ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMBA", "RAYON")

# Python and these libraries read them at startup, so they must be set before the process starts.
PIPELINE_ENVIRONMENT = {
    # The thread count changes the order of a floating-point sum, and so its last bits.
    **{f"{library}_NUM_THREADS": "1" for library in _THREADED_LIBRARIES},
    "VECLIB_MAXIMUM_THREADS": "1",
    "PYTHONHASHSEED": "0",  # It decides the iteration order of a set of strings.
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
}
