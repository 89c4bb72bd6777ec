import numpy as np

read = spoken = [{"audio": np.ones(100 + 37 * index, np.float32)} for index in range(100)]
