"""What every process of the sweep needs, done once in the process that they are forked from."""

import gc

import torch

import operators.database  # noqa: F401
from support.comparison import Case, judge

torch.set_num_threads(1)
judge([Case("warm-up", lambda x: [x.softmax(0)], [torch.ones(2)])])
gc.freeze()  # a collection in each child would copy every page
