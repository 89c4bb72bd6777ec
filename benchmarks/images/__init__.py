"""Shuffle JPEGs, decode a random box of each, and resize that to 224 x 224 uint8.

Every system antialiases. Feedline's filter is the bilinear one of Pillow and torchvision. The
peers' fastest is the area filter, so they are timed with that.
"""

BATCH_SIZE, SIZE = 64, 224
SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
