import numpy as np

import fp8rt

x = fp8rt.quantize(np.float32([[1, 2, 4], [0, -1, 2]]))
for row in fp8rt.matmul(x, x.T):
    print(f"{row[0]:g} {row[1]:g}")
