"""What every process of the sweep needs, done once in the process that they are forked from."""

import functools
import gc

import torch
from torch._export import utils

import operators.database  # noqa: F401
from support.comparison import Case, judge

# Each decomposition would load all of torch's operators again, which is half of its time.
utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
torch.set_num_threads(1)
judge([Case("warm-up", lambda x: [x.softmax(0)], [torch.ones(2)])])
gc.freeze()  # a collection in each child would copy every page
