import os

import torch

if not torch.cuda.is_available():  # here, since Triton reads it on import, and Transformers imports Triton
    os.environ.setdefault("TRITON_INTERPRET", "1")
