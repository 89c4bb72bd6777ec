"""A JPEG decoder that decodes only the region that a crop keeps.

No library that installs as a wheel decodes a region, and libjpeg spends as long on the Huffman
codes of a block that it skips as on those of one that it keeps.

`header`, `parameters` and `kernel_loader` do not import Numba. `partial_decode` runs the kernels:
`scan` (with `huffman` and `idct`), and then `color`.
"""
